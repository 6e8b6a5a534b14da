// Busy for a moment in `mix`, which is inlined in `digest`. The hot loop is all on one line of `mix`,
// so its time is there however a compiler lays it out.
package main
func mix(state uint64) uint64 {
	for step := 0; step < 10000; step++ { state = (state*31 + 7) % 1000003 % 65521 } // line 5
	return state
}
//go:noinline
func digest(state uint64) uint64 {
	for round := 0; round < 10000; round++ {
		state = mix(state) // line 11
	}
	return state
}

func main() {
	println(digest(1))
}
