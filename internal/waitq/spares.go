package waitq

import (
	"sync"
	"sync/atomic"
	"time"
)

// spares recycles waiters, so that waiting allocates nothing.
//
// A sync.Pool gives a core the waiter that is still in its cache, and lets the
// collector trim what a surge left. But once used it takes memory for every
// core, so a queue that never has two waiters at once makes do with first.
type spares[T any] struct {
	first     Waiter[T]
	firstBusy atomic.Bool
	rest      sync.Pool
}

func (s *spares[T]) get(alone bool) *Waiter[T] {
	w := &s.first
	if !alone || s.firstBusy.Swap(true) {
		if w, _ = s.rest.Get().(*Waiter[T]); w == nil {
			w = new(Waiter[T])
		}
	}
	if w.home == nil {
		w.home, w.wake = s, make(chan struct{}, 1)
	}
	return w
}

// put needs no lock.
func (s *spares[T]) put(w *Waiter[T]) {
	var zero T
	w.Value, w.done, w.err, w.next = zero, nil, nil, nil
	if w == &s.first {
		s.firstBusy.Store(false)
	} else {
		s.rest.Put(w)
	}
}

// begin readies an empty queue for a waiter. It drops the spares and the timer
// if they may come from the other side of a synctest bubble's wall: using a
// bubble's channel or timer outside it is fatal, and blocking on an outside one
// stops the bubble's clock. Bubbles cannot be told apart, so only outside them
// do these outlive an empty queue.
func (q *Queue[T]) begin() {
	was := q.bubbled
	q.bubbled = InBubble(time.Now())
	if was || q.bubbled || q.spares == nil {
		q.spares, q.alarm = new(spares[T]), alarm{}
	}
}

// InBubble reports whether time.Now gave now inside a synctest bubble, whose
// clock has no monotonic reading.
func InBubble(now time.Time) bool {
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the monotonic reading, which is the point.
}
