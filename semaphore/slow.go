package semaphore

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/waitq"
)

// This file is the slow path. Invariant: whenever the lock is free, the first
// waiter does not fit, no waiter is hopeless, and the alarm rings no later than
// the first waiter's expiry, which is the earliest.
//
// The alarm is set when the queue begins and when it rings, not at each
// handover: a new first waiter expires no sooner than the old one. Only a
// shedding brings expiries forward, and by then the alarm is already due.
//
// Acquire and Release read the clock before they lock, since that is the longest
// step of a handover. One who is then held up acts as of its call, so a waiter
// may be served, or expire, that much late. But nobody acts as of a time before
// the waiter ahead of it, or the one it serves, joined: expiries would fall out
// of order, and a negative wait would overflow the longest bounds.

func (s *Weighted) acquireSlow(ctx context.Context, n int64) error {
	mustNotBeNegative("weight", n)
	for hasFree(s.word.Load(), n) && ctx.Err() == nil {
		if w := s.word.reload(); ctx.Err() == nil && s.word.acquire(w, n) {
			return nil
		}
	}
	q, done := s.queue(), ctx.Done()

	now := q.lockTimed()
	if waitq.Ended(done) {
		q.unlock()
		return ctx.Err()
	}
	if q.takeLocked(n) {
		q.unlock()
		return nil
	}
	if err := q.refuseLocked(n); err != nil {
		q.unlock()
		return err
	}
	w := q.joinLocked(done, n, now)
	q.unlock()

	_, waited, err := q.Wait(ctx, w, q.leaveLocked)
	waitq.Report(q.onWait, waited, err, func() { s.Release(n) })
	return err
}

func (s *Weighted) releaseSlow(n int64) {
	mustNotBeNegative("weight", n)
	for hasHeld(s.word.Load(), n) {
		if s.word.release(s.word.reload(), n) {
			return
		}
	}
	q := s.queue()
	now := q.lockTimed()
	if held := q.held; n > held {
		q.unlock()
		panic(fmt.Sprintf("semaphore: released more than held: %d of %d", n, held))
	}
	q.held -= n
	if q.held == 0 && q.drained != nil {
		defer close(q.drained) // once the word is published, or Stats would contradict Close
		q.drained = nil
	}
	q.serveLocked(now)
	q.unlock()
}

// lockTimed locks, and returns the time if anyone waits. Otherwise its result
// means nothing, which spares refusals and wide weights the clock.
func (q *queue) lockTimed() (now time.Duration) {
	mayWait := q.word.Load()&frozen != 0
	if mayWait {
		now = q.now()
	}
	q.lock()
	if !mayWait && q.Front() != nil {
		now = q.now()
	}
	return now
}

func (q *queue) fitsLocked(n int64) bool {
	return n == 0 || n <= q.limit.Load()-q.held
}

// takeLocked takes n for a newcomer who need not wait.
func (q *queue) takeLocked(n int64) bool {
	// A pause holds up only those who have weight, however many are queued.
	behind := q.Front() != nil && q.limit.Load() > 0
	if q.closed || behind || !q.fitsLocked(n) {
		return false
	}
	q.held += n
	return true
}

// hopelessLocked returns the reason, if there is one, why no wait can get n.
func (q *queue) hopelessLocked(n int64) error {
	if q.closed {
		return errClosed
	}
	if limit := q.limit.Load(); limit > 0 && n > limit {
		return fmt.Errorf("semaphore: %w: weight %d is above the limit of %d", sluice.ErrTooLarge, n, limit)
	}
	return nil
}

// refuseLocked returns the reason, if there is one, why a newcomer may not queue.
func (q *queue) refuseLocked(n int64) error {
	err := q.hopelessLocked(n)
	switch {
	case err != nil:
		return err
	case q.expiry.neverQueues():
		err = q.overloadLocked(noRoom, 0)
	case q.maxWaiters > 0 && q.Len() >= q.maxWaiters:
		err = q.overloadLocked(queueFull, 0)
	default:
		return nil
	}
	q.rejected.Add(1)
	return err
}

// joinLocked queues a newcomer who got now from lockTimed.
func (q *queue) joinLocked(done <-chan struct{}, n int64, now time.Duration) *waitq.Waiter[int64] {
	if last := q.Back(); last != nil {
		return q.Push(done, n, max(now, last.Since))
	}
	now = q.now() // an early reading may predate the last shedding
	w := q.Push(done, n, now)
	q.expiry.queueBegan(now)
	q.setAlarmLocked(now)
	return w
}

func (q *queue) overloadLocked(why reason, waited time.Duration) error {
	return &overloadError{why, waited, q.held, q.limit.Load(), q.Len()}
}

// judgeLocked settles the waiters whose outcome, after a Close or a new limit,
// no longer depends on their place.
func (q *queue) judgeLocked() {
	now := q.now()
	for w := range q.All() {
		if err := q.hopelessLocked(w.Value); err != nil {
			q.Fail(w, now, err)
		} else if w.Value == 0 && q.limit.Load() == 0 {
			q.Grant(w, now)
		}
	}
}

// serveLocked settles waiters from the front, up to the first who must wait on.
func (q *queue) serveLocked(now time.Duration) {
	for w := q.Front(); w != nil; w = q.Front() {
		now = max(now, w.Since)
		if left, why := q.expiry.left(now, w.Since); left <= 0 {
			if q.Fail(w, now, q.overloadLocked(why, now-w.Since)) {
				q.rejected.Add(1)
				q.expiry.expired(now, why)
			}
			continue
		}
		if !q.fitsLocked(w.Value) {
			return
		}
		if q.Grant(w, now) {
			q.held += w.Value
		}
	}
}

func (q *queue) setAlarmLocked(now time.Duration) {
	if left, _ := q.expiry.left(now, q.Front().Since); left != forever {
		if q.ring == nil {
			q.ring = q.serve
		}
		q.SetAlarm(now, now+left, q.ring)
	}
}

// serve is what the alarm calls.
func (q *queue) serve() {
	q.lock()
	defer q.unlock()
	q.serveLocked(q.now())
	if q.Front() != nil {
		q.setAlarmLocked(q.now())
	}
}

// leaveLocked removes a waiter whose context has ended. The queue calls it with
// its bare lock.
func (q *queue) leaveLocked(w *waitq.Waiter[int64]) {
	q.freezeLocked()
	now := q.now()
	q.Fail(w, now, context.Canceled)
	q.serveLocked(now)
	q.publishLocked()
}
