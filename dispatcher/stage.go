package dispatcher

import (
	"context"
	"iter"
)

// Map returns a stream of the results of fn on the items of in, in their order.
// At most limit calls run at once. An item is taken only when a slot is free for
// it, and starts at once. Goroutines start on demand, so a high limit costs
// nothing by itself.
//
// A failed task yields an [*ItemError] in its place, and the rest go on. An
// error from the input is passed on unchanged, after every item taken before
// it, and Map reads on. So a stream that runs to its end gives one result or
// error for each element of in.
//
// Map is at most twice the limit ahead of its consumer, unless the consumer is
// waiting for a slow task: see [WithWindow] and [WithUnordered]. It ranges over
// in on another goroutine, and reports a Goexit there as its last error.
//
// Map panics if limit is below 1.
func Map[T, R any](in Stream[T], limit int, fn func(context.Context, T) (R, error), opts ...Option) Stream[R] {
	s := newStage(limit, fn, opts)
	if s.window != 0 && s.window < limit {
		misuse("window %d is below the limit %d", s.window, limit)
	}
	return func(ctx context.Context) iter.Seq2[R, error] {
		return func(yield func(R, error) bool) {
			e := newEngine(ctx, in, s, newOutbox[R](limit, s.window, s.unordered))
			more := e.runMap(in, yield)
			if err := e.conclude(); more {
				yieldErr(yield, err)
			}
		}
	}
}

// runMap yields outcomes until they run out or the run is aborted, and joins the
// run's goroutines. It reports whether the consumer wants more.
func (e *engine[T, R]) runMap(in Stream[T], yield func(R, error) bool) (more bool) {
	if e.feeding {
		e.goroutines.Go(func() { e.feed(in) })
	}
	defer e.goroutines.Wait()
	defer e.abort(nil)
	e.Lock()
	for {
		for !e.canDeliverLocked() {
			e.consumer.sleep(e)
		}
		if e.out.undelivered == 0 || e.aborted {
			e.Unlock()
			return true
		}
		out := e.out.pop()
		e.Unlock()
		if out.state == present && !yield(out.result, out.err) {
			return false
		}
		e.Lock()
		e.out.undelivered--
	}
}

// ForEach calls fn on each item of in, at most limit at once, and returns when
// every call has. It takes items and starts goroutines as [Map] does, but ranges
// over in on the caller's goroutine.
//
// It stops at the first error and returns it, never the cancellation that
// follows from it. A failed task gives an [*ItemError] and cancels the others.
// An error from the input lets the running tasks finish, and if one of them then
// fails, both errors are returned, joined. If ctx ends first, the error is the
// context's.
//
// ForEach panics if limit is below 1.
func ForEach[T any](ctx context.Context, in Stream[T], limit int, fn func(context.Context, T) error, opts ...Option) error {
	s := newStage(limit, func(ctx context.Context, item T) (struct{}, error) { return struct{}{}, fn(ctx, item) }, opts)
	if s.unordered || s.window != 0 {
		misuse("WithUnordered and WithWindow do not apply to ForEach")
	}
	e := newEngine(ctx, in, s, nil)
	e.runForEach(in)
	return e.conclude()
}

func (e *engine[T, R]) runForEach(in Stream[T]) {
	defer e.goroutines.Wait()
	defer e.cancel() // first, should the source call Goexit
	if e.feeding {
		e.feed(in)
	} else {
		e.Lock()
		e.Unlock() //nolint:staticcheck // Unlock starts the first worker.
	}
	e.goroutines.Wait()
}

// A stage is what every run of one Map or ForEach shares. It never changes.
type stage[T, R any] struct {
	*config
	limit   int
	task    func(context.Context, T) (R, error)
	prepare func(context.Context, T) error // WithBefore's function
	guarded bool                           // there is a gate or a pacer, and slots for more than may wait there
}

// defaults spares a stage without options an allocation.
var defaults config

func newStage[T, R any](limit int, task func(context.Context, T) (R, error), opts []Option) stage[T, R] {
	if limit < 1 {
		misuse("limit %d is below 1", limit)
	}
	s := stage[T, R]{config: &defaults, limit: limit, task: task}
	if len(opts) == 0 {
		return s
	}
	s.config = new(config)
	for _, opt := range opts {
		opt(s.config)
	}
	s.guarded = (s.gate != nil || s.pacer != nil) && limit > maxUnadmitted
	if s.before != nil {
		var ok bool
		if s.prepare, ok = s.before.(func(context.Context, T) error); !ok {
			misuse("WithBefore was given a %T, but the stage needs a %T", s.before, s.prepare)
		}
	}
	return s
}
