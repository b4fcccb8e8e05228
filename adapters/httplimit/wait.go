package httplimit

import (
	"context"
	"sync/atomic"
	"time"
)

// Invariant: a wait's bound is set once, by whichever comes first of Done, an Err
// that finds it overdue, and end. From then on every answer is the bound's.

// A wait is the context that a gate is entered with. It is the request's, but is
// also cancelled if the gate takes longer than the limiter allows. The gate may
// derive the handler's context from it, so it cannot have a deadline.
//
// A timer and a cancellable context cost more than most gates take to admit a
// request, so they are made only for a gate that looks.
type wait struct {
	context.Context // the request's

	limiter *limiter
	began   time.Duration
	bound   atomic.Pointer[bound]
}

// A bound is a context, and the timer that cancels it.
type bound struct {
	ctx    context.Context
	cancel context.CancelFunc
	timer  *time.Timer // nil if it was overdue from the start
}

// unbounded is the bound of a wait that ended before it needed one.
var unbounded = new(bound)

func (w *wait) Done() <-chan struct{} {
	if w.bound.Load() == nil {
		w.arm(w.left())
	}
	return w.current().Done()
}

func (w *wait) Err() error {
	if w.bound.Load() == nil {
		if left := w.left(); left < 0 {
			w.arm(left)
		}
	}
	return w.current().Err()
}

// Value is how context.Cause and derived contexts find the cancellable one.
func (w *wait) Value(key any) any { return w.current().Value(key) }

func (w *wait) current() context.Context {
	if b := w.bound.Load(); b != nil && b != unbounded {
		return b.ctx
	}
	return w.Context
}

func (w *wait) left() time.Duration { return w.limiter.maxWait - (w.limiter.now() - w.began) }

func (w *wait) arm(left time.Duration) {
	b := new(bound)
	b.ctx, b.cancel = context.WithCancel(w.Context)
	if left < 0 {
		b.cancel()
	} else {
		b.timer = time.AfterFunc(left, b.cancel)
	}
	if !w.bound.CompareAndSwap(nil, b) {
		b.stop()
		b.cancel()
	}
}

// end lifts the bound, and reports whether that came too late to keep it from
// cancelling w.
func (w *wait) end() (late bool) {
	return !w.bound.CompareAndSwap(nil, unbounded) && !w.bound.Load().stop()
}

func (b *bound) stop() bool { return b.timer != nil && b.timer.Stop() }

// release frees what arm made, once the handler has no more use for it.
func (w *wait) release() {
	if b := w.bound.Load(); b != nil && b != unbounded {
		b.cancel()
	}
}
