package lazyctx

import (
	"context"
	"sync/atomic"
	"time"
)

// A Reusable is a [Context] that serves one call after another, for as long as
// those calls ask it for nothing but a nil Err. That saves the allocation too.
//
// Invariant: its fields are written only in phase between, and read only by
// someone who has moved it out of phase untouched, which keeps it from getting
// back to between. So a callee that wrongly keeps one causes no data race: it
// sees a cancelled context, or that of a later call.
type Reusable struct {
	phase atomic.Int32
	c     Context
}

const (
	between   = iota // no call is under way
	untouched        // the call has kept nothing
	peeking          // Err is reading
	touched          // it belongs to this call for good
)

// Begin returns a context that ends with parent, at base plus d, or on End. r is
// nil or the result of End.
func (r *Reusable) Begin(parent context.Context, base time.Time, d time.Duration) *Reusable {
	if r == nil {
		r = new(Reusable)
	}
	r.c.parent, r.c.base, r.c.timeout, r.c.timed = parent, base, d, true
	r.phase.Store(untouched)
	return r
}

// End cancels the context. It returns r if that can serve again, or else nil.
func (r *Reusable) End() *Reusable {
	if r.phase.CompareAndSwap(untouched, between) {
		r.c.parent = nil
		return r
	}
	r.touch().Cancel()
	return nil
}

func (r *Reusable) touch() *Context {
	for {
		phase := r.phase.Load()
		if phase == between {
			c := WithCancel(context.Background())
			c.Cancel()
			return c
		}
		if phase == touched || r.phase.CompareAndSwap(phase, touched) {
			return &r.c
		}
	}
}

// Err is [Context.Err].
func (r *Reusable) Err() error {
	if r.phase.CompareAndSwap(untouched, peeking) {
		inTime := r.c.inTime()
		if r.phase.CompareAndSwap(peeking, untouched) && inTime {
			return nil
		}
	}
	return r.touch().Err()
}

// Deadline is [Context.Deadline].
func (r *Reusable) Deadline() (time.Time, bool) { return r.touch().Deadline() }

// Done is [Context.Done].
func (r *Reusable) Done() <-chan struct{} { return r.touch().Done() }

// Value is [Context.Value].
func (r *Reusable) Value(key any) any { return r.touch().Value(key) }

// String is [Context.String].
func (r *Reusable) String() string { return r.touch().String() }
