package docs_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"testing"

	"github.com/sluice/sluice/dispatcher"
)

func paged[T any](list func(ctx context.Context, cursor string) (items []T, next string, err error)) dispatcher.Stream[T] {
	return func(ctx context.Context) iter.Seq2[T, error] {
		return func(yield func(T, error) bool) {
			for cursor := ""; ; {
				items, next, err := list(ctx, cursor)
				if err != nil {
					var none T
					yield(none, err)
					return
				}
				for _, item := range items {
					if !yield(item, nil) {
						return
					}
				}
				if cursor = next; cursor == "" {
					return
				}
			}
		}
	}
}

func Example_pagedSource() {
	orders := paged(func(_ context.Context, cursor string) ([]int, string, error) {
		fmt.Printf("GET /orders?after=%s\n", cursor)
		last := len(cursor) * 2
		return []int{last + 1, last + 2}, cursor + "x", nil // it never ends
	})
	for order, err := range orders.All(context.Background()) {
		fmt.Println(order, err)
		if order == 3 {
			break
		}
	}
	// Output:
	// GET /orders?after=
	// 1 <nil>
	// 2 <nil>
	// GET /orders?after=x
	// 3 <nil>
}

func TestPagedStartsAfreshAndEndsWithTheLastPageOrAnError(t *testing.T) {
	var failure error
	orders := paged(func(_ context.Context, cursor string) ([]int, string, error) {
		if cursor == "" {
			return []int{1, 2}, "more", nil
		}
		return nil, "", failure
	})
	for _, failure = range []error{errors.New("500"), nil} {
		if got, err := gather(t.Context(), orders); !slices.Equal(got, []int{1, 2}) || !errors.Is(err, failure) {
			t.Errorf("got %v and %v, want [1 2] and %v", got, err, failure)
		}
	}
}
