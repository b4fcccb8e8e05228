// Package waitq is the first-come, first-served queue in which the callers of
// a semaphore, a bucket or a pool wait.
//
// Invariant: a waiter leaves the queue exactly once, under the lock, through
// [Queue.Grant] or [Queue.Fail], and then gets exactly one wake-up. A caller
// whose context ends does not walk away: it takes the lock and fails itself,
// unless someone settled it first. So the owner and the caller never disagree
// about who holds what, and no grant needs to be undone.
//
// Times are readings of the owner's clock, of which only differences matter.
package waitq

import (
	"iter"
	"sync/atomic"
	"time"
)

// A Queue is a list of waiters, and the lock that guards both the list and its
// owner's state. Methods need the lock unless they say otherwise. The zero
// value is ready.
type Queue[T any] struct {
	// A handover writes only these, which fit in one cache line.
	mu            mutex
	front, back   *Waiter[T]
	settled       *Waiter[T] // to be woken by Unlock, oldest first
	lastSettled   *Waiter[T]
	len, waitTime atomic.Int64 // also read without mu

	spares  *spares[T]
	alarm   alarm
	bubbled bool // whether those two belong to a synctest bubble
}

// Lock takes the lock.
func (q *Queue[T]) Lock() { q.mu.Lock() }

// Unlock drops the lock, and then wakes the waiters that were settled under it.
func (q *Queue[T]) Unlock() {
	w := q.settled
	q.settled, q.lastSettled = nil, nil
	q.mu.Unlock()
	for w != nil {
		next := w.next // once woken, w may be reused
		w.wake <- struct{}{}
		w = next
	}
}

// Len returns the number of waiters. It needs no lock.
func (q *Queue[T]) Len() int { return int(q.len.Load()) }

// WaitTime returns the total of the finished waits, which stops at the largest
// Duration. It needs no lock.
func (q *Queue[T]) WaitTime() time.Duration { return time.Duration(q.waitTime.Load()) }

// Front returns the waiter who came first, or nil.
func (q *Queue[T]) Front() *Waiter[T] { return q.front }

// Back returns the waiter who came last, or nil.
func (q *Queue[T]) Back() *Waiter[T] { return q.back }

// All yields the waiters in order. The loop may settle the one it was given.
func (q *Queue[T]) All() iter.Seq[*Waiter[T]] {
	return func(yield func(*Waiter[T]) bool) {
		for w := q.front; w != nil; {
			next := w.next
			if !yield(w) {
				return
			}
			w = next
		}
	}
}

// Push adds a waiter at the back. The caller must unlock and then call
// [Queue.Wait]. done is its context's Done channel, fetched before locking
// because a context may be the user's code.
func (q *Queue[T]) Push(done <-chan struct{}, value T, now time.Duration) *Waiter[T] {
	if q.front == nil {
		q.begin()
	}
	w := q.spares.get(q.front == nil)
	w.Value, w.Since, w.done, w.queued = value, now, done, true
	w.prev, w.next = q.back, nil
	if q.back == nil {
		q.front = w
	} else {
		q.back.next = w
	}
	q.back = w
	q.len.Add(1)
	return w
}

// Grant removes w and reports whether it got what it waited for. If not, its
// context ended first: it gets the context's error, and the owner must take
// nothing on its behalf. The owner may use w until it unlocks.
func (q *Queue[T]) Grant(w *Waiter[T], now time.Duration) bool {
	return q.settle(w, now, nil)
}

// Fail removes w and reports whether it gets err. If not, its context ended
// first, and it gets the context's error.
func (q *Queue[T]) Fail(w *Waiter[T], now time.Duration, err error) bool {
	return q.settle(w, now, err)
}

func (q *Queue[T]) settle(w *Waiter[T], now time.Duration, err error) bool {
	switch {
	case q.front == q.back:
		q.front, q.back = nil, nil
		q.alarm.stop()
	case w == q.front:
		q.front = w.next
	case w == q.back:
		q.back, w.prev.next = w.prev, nil
	default:
		w.prev.next, w.next.prev = w.next, w.prev
	}
	w.prev, w.next, w.queued = nil, nil, false
	q.len.Add(-1)

	w.err, w.gaveUp, w.waited = err, w.GaveUp(), max(now-w.Since, 0)
	q.waitTime.Store(int64(Later(q.WaitTime(), w.waited)))

	if q.settled == nil {
		q.settled = w
	} else {
		q.lastSettled.next = w
	}
	q.lastSettled = w
	return !w.gaveUp
}
