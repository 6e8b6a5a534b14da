// Nearly all the time is in `scramble`, which is too large for the compiler to inline unless a profile shows that it is hot.
package main

import "fmt"

func scramble(value uint64) uint64 {
	value = (value ^ value>>31) * 0x7fb5d329728ea185
	value = (value ^ value>>27) * 0x81dadef4bc2dd44d
	value = (value ^ value>>33) * 0xff51afd7ed558ccd
	value = (value ^ value>>33) * 0xc4ceb9fe1a85ec53
	value = (value ^ value>>30) * 0xbf58476d1ce4e5b9
	value = (value ^ value>>27) * 0x94d049bb133111eb
	value = (value ^ value>>29) * 0x9e3779b97f4a7c15
	value = (value ^ value>>32) * 0xd6e8feb86659fd93
	value = (value ^ value>>28) * 0x2545f4914f6cdd1d
	value = (value ^ value>>26) * 0xda942042e4dd58b5
	return value
}

func main() {
	value := uint64(1)
	for round := 0; round < 30000000; round++ {
		value = scramble(value) + 1
	}
	fmt.Println(value)
}
