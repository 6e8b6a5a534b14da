// Writes Go's own CPU profile of itself to the file that is named.
package main

import (
	"os"
	"runtime/pprof"
)

//go:noinline
func busy(state uint64) uint64 {
	for round := 0; round < 200000000; round++ {
		state = state*31%1000003 + 7
	}
	return state
}

func main() {
	file, _ := os.Create(os.Args[1])
	pprof.StartCPUProfile(file)
	busy(1)
	pprof.StopCPUProfile()
}
