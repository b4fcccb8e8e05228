package sluice_test

import (
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"golang.org/x/time/rate"
	"pgregory.net/rapid"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/rapidtest"
)

var _ sluice.Pacer = (*rate.Limiter)(nil)

func TestMain(m *testing.M) { rapidtest.Main(m) }

func TestRetryAfterFindsTheOutermostDelayThroughAnyWrapping(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		err := sluice.ErrOverloaded
		var want time.Duration
		var attached bool
		t.Repeat(map[string]func(*rapid.T){
			"wrap": func(*rapid.T) { err = fmt.Errorf("calling: %w", err) },
			"join": func(*rapid.T) { err = errors.Join(io.EOF, err) },
			"delay": func(t *rapid.T) {
				d, text := time.Duration(rapid.Int64().Draw(t, "d")), err.Error()
				err, want, attached = sluice.WithRetryAfter(err, d), max(d, 0), true
				if err.Error() != text {
					t.Fatalf("the text changed from %q to %q", text, err)
				}
			},
			"": func(t *rapid.T) {
				if got, ok := sluice.RetryAfter(err); got != want || ok != attached {
					t.Fatalf("RetryAfter = %v, %v; want %v, %v", got, ok, want, attached)
				}
				if !errors.Is(err, sluice.ErrOverloaded) || errors.Is(err, sluice.ErrUnavailable) {
					t.Fatalf("%v no longer matches only its cause", err)
				}
			},
		})
	})
}

func TestRetryAfterFindsTheEarliestOfJoinedDelays(t *testing.T) {
	deep := fmt.Errorf("calling: %w", sluice.WithRetryAfter(io.EOF, time.Second))
	if got, _ := sluice.RetryAfter(errors.Join(deep, sluice.WithRetryAfter(io.EOF, time.Hour))); got != time.Second {
		t.Errorf("RetryAfter = %v", got)
	}
}

func TestSuccessCarriesNoDelay(t *testing.T) {
	if err := sluice.WithRetryAfter(nil, time.Second); err != nil {
		t.Errorf("WithRetryAfter(nil) = %v", err)
	}
	if d, ok := sluice.RetryAfter(nil); ok {
		t.Errorf("RetryAfter(nil) = %v, true", d)
	}
}

func ExampleWithRetryAfter() {
	err := sluice.WithRetryAfter(errors.New("429 Too Many Requests"), 2*time.Second)
	err = fmt.Errorf("sending row 7: %w", err)

	if d, ok := sluice.RetryAfter(err); ok {
		fmt.Printf("%v; try again in %v\n", err, d)
	}
	// Output: sending row 7: 429 Too Many Requests; try again in 2s
}
