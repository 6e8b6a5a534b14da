// Runs through much of the standard library for a few seconds.
package main

import (
	"bytes"
	"compress/flate"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"sort"
)

func main() {
	for round := 0; round < 4000; round++ {
		pattern := regexp.MustCompile(`(\d+)\.(\d{2}|[a-f]+)e?`)
		words, table := []string{}, map[string]interface{}{}
		for at := 0; at < 50; at++ {
			word := fmt.Sprintf("%.3e %q %v", float64(round*at)/7, "é", []int{at})
			words = append(words, pattern.ReplaceAllString(word, "$2"))
			table[word] = []interface{}{at, word, 1.5}
		}
		sort.Strings(words)
		text, _ := json.Marshal(table)
		var packed bytes.Buffer
		writer, _ := flate.NewWriter(&packed, 5)
		writer.Write(text)
		writer.Close()
		text, _ = io.ReadAll(flate.NewReader(&packed))
		json.Unmarshal(text, &table)
	}
}
