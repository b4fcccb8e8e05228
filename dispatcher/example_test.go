package dispatcher_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice/sluice/dispatcher"
)

// Fifty tasks run five at a time. Number 23 fails: its error arrives in its
// place, and the other results arrive too.
func Example() {
	numbers := make([]int, 50)
	for i := range numbers {
		numbers[i] = i
	}
	square := func(_ context.Context, n int) (int, error) {
		if n == 23 {
			return 0, errors.New("unlucky")
		}
		return n * n, nil
	}

	var results []int
	for result, err := range dispatcher.Map(dispatcher.FromSlice(numbers), 5, square).All(context.Background()) {
		if err != nil {
			fmt.Printf("after %d results: %v\n", len(results), err)
			continue
		}
		results = append(results, result)
	}
	fmt.Println(len(results), "results, ending in", results[46:])
	// Output:
	// after 23 results: dispatcher: item 23: unlucky
	// 49 results, ending in [2209 2304 2401]
}
