package tokenbucket

import (
	"context"
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
)

type reason uint8

const (
	pastDeadline reason = iota
	queueFull
	keysFull
)

// overloadError is formatted only when read, since refusals come in floods and
// are made under a lock.
type overloadError struct {
	why             reason
	delay, patience time.Duration
	count           int // of waiters, or of keys
}

// withDelay returns e, carrying its delay if that is finite.
func (e *overloadError) withDelay() error {
	if e.delay == forever {
		return e
	}
	return sluice.WithRetryAfter(e, e.delay)
}

func (e *overloadError) Unwrap() error { return sluice.ErrOverloaded }

func (e *overloadError) Is(target error) bool {
	return e.why == pastDeadline && target == context.DeadlineExceeded
}

func (e *overloadError) Error() string {
	var cause string
	switch e.why {
	case pastDeadline:
		cause = fmt.Sprintf("would wait %v, but the deadline is in %v (%d waiting)", e.delay, e.patience, e.count)
	case queueFull:
		cause = fmt.Sprintf("queue full (%d waiting)", e.count)
	case keysFull:
		cause = fmt.Sprintf("no room for a new key (%d in use)", e.count)
	}
	return fmt.Sprintf("tokenbucket: %v: %s", e.Unwrap(), cause)
}

func errTooLarge(n, burst int) error {
	return fmt.Errorf("tokenbucket: %w: asked for %d, above the burst of %d", sluice.ErrTooLarge, n, burst)
}

func mustNotBeNegative(name string, n int) {
	if n < 0 {
		panicNegative(name, n)
	}
}

// panicNegative stands apart so that the check is inlined.
func panicNegative(name string, n int) {
	panic(fmt.Sprintf("tokenbucket: negative %s: %d", name, n))
}

func mustBeValid(r rate.Limit, burst int) {
	if r < 0 || math.IsNaN(float64(r)) {
		panic(fmt.Sprintf("tokenbucket: the rate must be 0 or more, not %v", r))
	}
	mustNotBeNegative("burst", burst)
}
