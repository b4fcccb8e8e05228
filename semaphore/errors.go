package semaphore

import (
	"fmt"
	"time"

	"github.com/sluice/sluice"
)

var errClosed = fmt.Errorf("semaphore: %w", sluice.ErrClosed)

type reason uint8

const (
	noRoom reason = iota
	queueFull
	waitedTooLong
	shed
)

// overloadError is formatted only if someone reads it: an overloaded server
// makes many, under the lock, and reads few.
type overloadError struct {
	why          reason
	waited       time.Duration
	inUse, limit int64
	waiting      int
}

func (e *overloadError) Unwrap() error { return sluice.ErrOverloaded }

func (e *overloadError) Error() string {
	why := [...]string{
		noRoom:        "no room",
		queueFull:     "queue full",
		waitedTooLong: "waited " + e.waited.String(),
		shed:          "shed after " + e.waited.String(),
	}[e.why]
	return fmt.Sprintf("semaphore: %v: %s (%d of %d in use, %d waiting)", e.Unwrap(), why, e.inUse, e.limit, e.waiting)
}

func mustNotBeNegative[N ~int | ~int64](name string, n N) {
	if n < 0 {
		panic(fmt.Sprintf("semaphore: negative %s: %v", name, n))
	}
}
