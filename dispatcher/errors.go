package dispatcher

import (
	"errors"
	"fmt"
	"runtime/debug"
)

var (
	errTaskExited   = errors.New("the task called runtime.Goexit")
	errSourceExited = errors.New("dispatcher: the source called runtime.Goexit")
)

// An ItemError reports that a task failed for good.
type ItemError struct {
	Index int   // the item's place in its stage's input, from 0, errors counted
	Item  any   // the task's argument
	Err   error // from the last attempt
}

// Error gives the index and the cause. It leaves out the item, which may be
// large or private.
func (e *ItemError) Error() string { return fmt.Sprintf("dispatcher: item %d: %v", e.Index, e.Err) }

// Unwrap returns e.Err.
func (e *ItemError) Unwrap() error { return e.Err }

// A PanicError is the value with which the caller's goroutine panics after a
// task or a source has. It is wrapped once, however many stages it crosses.
type PanicError struct {
	Value any    // what was passed to panic
	Stack []byte // of the goroutine that panicked
}

// Error gives the value and the stack, so that a crash shows where it began.
func (e *PanicError) Error() string {
	return fmt.Sprintf("dispatcher: panic: %v\n\n%s", e.Value, e.Stack)
}

// Unwrap returns e.Value if that is an error, and nil if not.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

// asPanicError wraps the result of recover, and returns nil for nil. Call it
// from the deferred function, while the stack still shows the panic.
func asPanicError(recovered any) *PanicError {
	switch v := recovered.(type) {
	case nil:
		return nil
	case *PanicError:
		return v
	default:
		return &PanicError{Value: v, Stack: debug.Stack()}
	}
}

// join is errors.Join, except that one error stays as it is.
func join(errs []error) error {
	if len(errs) == 1 {
		return errs[0]
	}
	return errors.Join(errs...)
}

// misuse panics over a mistake in the calling program.
func misuse(format string, args ...any) {
	panic("dispatcher: " + fmt.Sprintf(format, args...))
}
