package dispatcher

import (
	"context"
	"errors"
	"iter"
	"sync"

	"github.com/sluice/sluice/internal/waitq"
)

// Until returns a stream that follows source until stop is closed, and then
// ends without an error, so that later stages finish all they have taken. Close
// stop on the first Ctrl-C, and cancel the context on the second.
//
// When stop closes, Until cancels the source's context, forwards the element
// that the source was producing, if any, and asks for no more. From then on it
// hides an error that matches [context.Canceled], and no other.
//
// Wrap the source itself: a stage inside Until would be aborted, not drained.
func Until[T any](source Stream[T], stop <-chan struct{}) Stream[T] {
	return func(ctx context.Context) iter.Seq2[T, error] {
		return until(relink(ctx, source), stop).All(ctx)
	}
}

// until ends silently at a cancel too, which All then reports.
func until[T any](source Stream[T], stop <-chan struct{}) Stream[T] {
	return func(ctx context.Context) iter.Seq2[T, error] {
		return func(yield func(T, error) bool) {
			ctx, cancel := context.WithCancel(ctx)
			var watcher sync.WaitGroup
			defer watcher.Wait()
			defer cancel()
			watcher.Go(func() {
				receive(ctx, stop)
				cancel()
			})
			// The watcher is for a source that blocks, and may be late.
			stopped := func() bool {
				if waitq.Ended(stop) {
					cancel()
				}
				return ctx.Err() != nil
			}

			if stopped() {
				return
			}
			for item, err := range source(ctx) {
				echo := err != nil && errors.Is(err, context.Canceled) && stopped()
				if echo || !yield(item, err) || stopped() {
					cancel()
					return
				}
			}
		}
	}
}
