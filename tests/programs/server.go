// server: an HTTP server and its client. Two handlers run the same code, one three times as long, and only their labels differ.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"runtime/pprof"
)

var sum int

//go:noinline
func work(rounds int) {
	for round := 0; round < rounds; round++ {
		sum += round
	}
}

func handle(name string, rounds int) {
	http.HandleFunc("/"+name, func(_ http.ResponseWriter, request *http.Request) {
		pprof.Do(request.Context(), pprof.Labels("handler", name), func(context.Context) { work(rounds) })
	})
}

func main() {
	handle("search", 3_000_000)
	handle("cart", 1_000_000)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go http.Serve(listener, nil)
	fmt.Println("ready")
	for {
		for _, name := range []string{"search", "cart"} {
			response, err := http.Get(fmt.Sprintf("http://%s/%s", listener.Addr(), name))
			if err != nil {
				log.Fatal(err)
			}
			response.Body.Close()
		}
	}
}
