// Busy for a moment in `mix`, which is inlined in `digest`.
package main

func mix(state uint64) uint64 {
	return (state*31 + 7) % 1000003 % 65521 // line 5
}

//go:noinline
func digest(state uint64) uint64 {
	for round := 0; round < 100000000; round++ {
		state = mix(state) // line 11
	}
	return state
}

func main() {
	println(digest(1))
}
