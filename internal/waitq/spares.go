package waitq

import (
	"sync/atomic"
	"time"
)

// maxSpares bounds the waiters kept beyond those in the queue, so that one
// surge does not hold its memory for good.
const maxSpares = 256

// spares recycles waiters, so that waiting allocates nothing.
type spares[T any] struct {
	// Guarded by the queue's lock.
	ready   *Waiter[T]
	alive   int64 // queued, spare, or on their way back
	bubbled bool  // whether they were made inside a synctest bubble

	// Woken callers push here without the lock. get takes the whole stack and
	// never pops one, which rules out ABA.
	returned atomic.Pointer[Waiter[T]]
}

func (s *spares[T]) get() *Waiter[T] {
	w := s.ready
	if w == nil {
		w = s.returned.Swap(nil)
	}
	if w == nil {
		s.alive++
		return &Waiter[T]{wake: make(chan struct{}, 1)}
	}
	s.ready = w.next
	return w
}

// wants reports whether a waiter that leaves a queue of n others should come
// back through put.
func (s *spares[T]) wants(n int64) bool {
	if s.alive <= n+maxSpares {
		return true
	}
	s.alive--
	return false
}

// put needs no lock.
func (s *spares[T]) put(w *Waiter[T]) {
	var zero T
	w.Value, w.done, w.err = zero, nil, nil
	for {
		w.next = s.returned.Load()
		if s.returned.CompareAndSwap(w.next, w) {
			return
		}
	}
}

// dropIfForeign forgets the spares, and says so, if they may come from the
// other side of a synctest bubble's wall: using a bubble's channel or timer
// outside it is fatal, and blocking on an outside one stops the bubble's clock.
// Bubbles cannot be told apart, so only outside them do spares outlive an empty
// queue.
func (s *spares[T]) dropIfForeign() bool {
	was := s.bubbled
	s.bubbled = InBubble(time.Now())
	if !was && !s.bubbled {
		return false
	}
	s.ready, s.alive = nil, 0
	s.returned.Store(nil)
	return true
}

// InBubble reports whether time.Now gave now inside a synctest bubble, whose
// clock has no monotonic reading.
func InBubble(now time.Time) bool {
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the monotonic reading, which is the point.
}
