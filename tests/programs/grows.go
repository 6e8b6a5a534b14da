// Calls a function 2,020 times, on stacks that have to grow and move, and allocates through C meanwhile.
package main

// #include <stdlib.h>
// static void *volatile kept;
// __attribute__((noinline)) void from_c(void) { kept = malloc(1000); }
import "C"

//go:noinline
func descend(depth int) int {
	if depth == 0 {
		C.from_c()
		return 0
	}
	return descend(depth-1) + 1
}

func main() {
	depths := make(chan int)
	for goroutine := 0; goroutine < 20; goroutine++ {
		go func() { depths <- descend(100) }()
		if <-depths != 100 {
			panic("a stack was damaged")
		}
	}
}
