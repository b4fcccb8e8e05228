package dispatcher

import (
	"context"
	"errors"
	"iter"
)

// Until returns a stream that follows source until stop is closed, and then
// ends without an error, so that later stages finish all they have taken. Close
// stop on the first Ctrl-C, and cancel the context on the second.
//
// When stop closes, Until cancels the source's context, forwards the element
// that the source was producing, if any, and asks for no more. From then on it
// hides [context.Canceled], and no other error.
//
// Wrap the source itself: a stage inside Until would be aborted, not drained.
func Until[T any](source Stream[T], stop <-chan struct{}) Stream[T] {
	until := func(ctx context.Context) iter.Seq2[T, error] {
		return func(yield func(T, error) bool) {
			if isClosed(stop) {
				return
			}
			ctx, release := cancelOn(ctx, stop)
			defer release()
			for item, err := range source(ctx) {
				if errors.Is(err, context.Canceled) && isClosed(stop) {
					return
				}
				if !yield(item, err) || isClosed(stop) {
					return
				}
			}
		}
	}
	return Stream[T](until).All
}

// cancelOn returns a context that also ends when stop closes. release ends it,
// and waits for the goroutine that watches stop.
func cancelOn(parent context.Context, stop <-chan struct{}) (ctx context.Context, release func()) {
	ctx, cancel := context.WithCancel(parent)
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		receive(ctx, stop)
		cancel()
	}()
	return ctx, func() {
		cancel()
		<-watched
	}
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
