// Spins in a leaf function, under a method, an inlined call and a closure.
package main

import (
	"os"
	"runtime"
	"syscall"
	"unsafe"
)

type worker struct{ rounds int }

//go:noinline
func spin() {
	for {
	}
}

//go:noinline
func (w *worker) run() {
	spin()
	w.rounds++
}

func inlined(w *worker) {
	w.run()
}

//go:noinline
func call(function func()) {
	function()
}

// The main thread takes SIGABRT, so main must run on it.
func init() { runtime.LockOSThread() }

func main() {
	// Go's own handler would catch SIGABRT. Its default action dumps the thread where it is.
	var defaultAction [4]uint64
	syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(syscall.SIGABRT), uintptr(unsafe.Pointer(&defaultAction)), 0, 8, 0, 0)
	os.Stdout.WriteString("ready\n")
	call(func() {
		inlined(&worker{})
	})
}
