// labels: two goroutines with labels and one without take turns on one thread. Each is busy in a function of its own.
package main

import (
	"context"
	"fmt"
	"runtime"
	"runtime/pprof"
	"strings"
)

var sum int

//go:noinline
func spin() {
	for round := 0; round < 200000; round++ {
		sum += round
	}
}

//go:noinline
func few() { spin() }

//go:noinline
func many() { spin() }

//go:noinline
func none() { spin() }

func repeat(work func(), pairs ...string) {
	if len(pairs) > 0 {
		pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels(pairs...)))
	}
	for {
		work()
		runtime.Gosched()
	}
}

func main() {
	runtime.GOMAXPROCS(1)
	go repeat(few, "job", "few", "pid", "own; <b>\x1b", "long", strings.Repeat("x", 5000))
	go repeat(many, "job", "many", "a", "1", "b", "2", "c", "3", "d", "4", "e", "5", "f", "6", "z", "last")
	fmt.Println("ready")
	repeat(none)
}
