// Busy in very short Go functions, then in the clock, and then in C.
package main

/*
__attribute__((noipa)) static void c_leaf(void) { for (volatile int round = 0; round < 1000; round++); }
__attribute__((noipa)) void c_work(void) { for (int round = 0; round < 400000; round++) c_leaf(); }
*/
import "C"
import "time"

//go:noinline
func leaf(value int) int { return value * value * value % 1000003 }

//go:noinline
func brief(value int) int { return leaf(value) * leaf(value+1) }

//go:noinline
func inClock() {
	for start := time.Now(); time.Since(start) < time.Second/2; {
	}
}

//go:noinline
func inC() { C.c_work() }

func main() {
	for round := 0; round < 100000000; round++ {
		brief(round)
	}
	inClock()
	inC()
}
