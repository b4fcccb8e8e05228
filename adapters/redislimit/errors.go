package redislimit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice"
)

// ErrLeaseLost means that a [Semaphore] took a permit from work that was under
// way, because it could not renew the lease in time or the server had forgotten
// it. It is the [context.Cause] of the work's context.
var ErrLeaseLost = errors.New("redislimit: lease lost")

// errUnavailable gives only the cause's text. A Client's timeout often matches
// context.DeadlineExceeded, which a caller would take for its own.
func errUnavailable(cause string) error {
	return fmt.Errorf("redislimit: %w: %s", sluice.ErrUnavailable, cause)
}

func errTooLarge(n int64, bound string, size int64) error {
	return fmt.Errorf("redislimit: %w: asked for %d, above the %s of %d", sluice.ErrTooLarge, n, bound, size)
}

func errQueueFull(waiting int) error {
	return fmt.Errorf("redislimit: %w: queue full (%d waiting)", sluice.ErrOverloaded, waiting)
}

// A deadlineError refuses a wait that cannot end in time.
type deadlineError struct {
	delay, patience time.Duration
	ahead           int
}

func (e *deadlineError) Unwrap() []error {
	return []error{sluice.ErrOverloaded, context.DeadlineExceeded}
}

func (e *deadlineError) Error() string {
	return fmt.Sprintf("redislimit: %v: would wait %v, but the deadline is in %v (%d waiting)",
		sluice.ErrOverloaded, e.delay, e.patience, e.ahead)
}

func mustNotBeNegative(name string, n int64) {
	if n < 0 {
		panic(fmt.Sprintf("redislimit: negative %s: %d", name, n))
	}
}
