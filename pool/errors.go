package pool

import (
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice"
)

var (
	errClosed        = fmt.Errorf("pool: %w", sluice.ErrClosed)
	errQueueFull     = fmt.Errorf("%w: queue full", sluice.ErrOverloaded)
	errShed          = fmt.Errorf("%w: shed, too near its deadline", sluice.ErrOverloaded)
	errWaitedTooLong = sluice.ErrOverloaded
	errGoexit        = errors.New("runtime.Goexit was called")
)

// A waitError says why a caller got nothing in time. It is formatted only if
// someone reads it: an overloaded server makes many and reads few.
type waitError struct {
	cause, failure           error // failure is New's, or nil
	waited                   time.Duration
	inUse, creating, waiting int64
}

// diagnose needs no lock.
func (p *Pool[T]) diagnose(cause error, waited time.Duration) *waitError {
	e := &waitError{
		cause:    cause,
		waited:   waited,
		inUse:    p.inUse(p.idle.len()),
		creating: p.counts.creating.Load(),
		waiting:  int64(p.q.Len()),
	}
	if failure := p.maker.failure.Load(); failure != nil {
		e.failure = *failure
	}
	return e
}

func (e *waitError) Unwrap() []error {
	if e.failure == nil {
		return []error{e.cause}
	}
	return []error{e.cause, e.failure}
}

func (e *waitError) Error() string {
	text := "pool: " + e.cause.Error()
	if !errors.Is(e.cause, errQueueFull) {
		text += ": waited " + e.waited.String()
	}
	text += fmt.Sprintf(" (%d in use, %d being made, %d waiting)", e.inUse, e.creating, e.waiting)
	if e.failure != nil {
		text += ": " + e.failure.Error()
	}
	return text
}

// A panicError stands for the panic of a hook that ran on a goroutine of the pool's.
type panicError struct {
	value any
	stack []byte
}

func (e *panicError) Error() string { return fmt.Sprintf("panic: %v", e.value) }

func (e *panicError) Unwrap() error {
	err, _ := e.value.(error)
	return err
}
