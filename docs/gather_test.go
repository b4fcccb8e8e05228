package docs_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"

	"github.com/sluice/sluice/dispatcher"
)

func gather[T any](ctx context.Context, s dispatcher.Stream[T]) ([]T, error) {
	var results []T
	var errs []error
	for result, err := range s.All(ctx) {
		if err != nil {
			errs = append(errs, err)
			continue
		}
		results = append(results, result)
	}
	return results, errors.Join(errs...)
}

func parse(_ context.Context, s string) (int, error) { return strconv.Atoi(s) }

func Example_everyError() {
	lines := dispatcher.FromSlice([]string{"1", "two", "3", "four"})
	numbers, err := gather(context.Background(), dispatcher.Map(lines, 4, parse))
	fmt.Println(numbers)
	fmt.Println(err)
	// Output:
	// [1 3]
	// dispatcher: item 1: strconv.Atoi: parsing "two": invalid syntax
	// dispatcher: item 3: strconv.Atoi: parsing "four": invalid syntax
}

func TestGatherReportsACancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	_, err := gather(ctx, dispatcher.Map(dispatcher.FromSlice(make([]int, 100)), 4, func(context.Context, int) (int, error) {
		cancel()
		return 0, nil
	}))
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the cancellation", err)
	}
}
