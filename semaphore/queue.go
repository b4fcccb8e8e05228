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

// lock takes the lock and stops the fast path, so that s.held is the whole truth.
func (s *Weighted) lock() {
	s.q.Lock()
	s.freezeLocked()
}

func (s *Weighted) unlock() {
	s.publishLocked()
	s.q.Unlock()
}

func (s *Weighted) freezeLocked() { s.held += int64(heldOf(s.word.freeze())) }

// publishLocked puts the state back in the word, and restarts the fast path if
// the word can speak for it.
func (s *Weighted) publishLocked() {
	limit := s.limit.Load()
	w := pack(limit, s.held)
	if s.q.Front() != nil || s.closed || s.held > limit {
		w |= frozen
	}
	s.held -= int64(heldOf(w))
	if s.word.Load() != w { // a handover leaves it as it was
		s.word.Store(w)
	}
}

func (s *Weighted) acquireSlow(ctx context.Context, n int64) error {
	mustNotBeNegative("weight", n)
	for hasFree(s.word.Load(), n) && ctx.Err() == nil {
		if w := s.word.reload(); ctx.Err() == nil && s.word.acquire(w, n) {
			return nil
		}
	}
	done := ctx.Done()

	s.lock()
	if waitq.Ended(done) {
		s.unlock()
		return ctx.Err()
	}
	if s.takeLocked(n) {
		s.unlock()
		return nil
	}
	if err := s.refuseLocked(n); err != nil {
		s.unlock()
		return err
	}
	if s.epoch.IsZero() {
		s.epoch, s.ring = time.Now(), s.serve
	}
	now := time.Since(s.epoch)
	w := s.q.Push(done, n, now)
	if s.q.Front() == w {
		s.expiry.queueBegan(now)
		s.setAlarmLocked(now)
	}
	s.unlock()

	_, waited, err := s.q.Wait(ctx, w, s.leaveLocked)
	waitq.Report(s.onWait, waited, err, func() { s.Release(n) })
	return err
}

func (s *Weighted) releaseSlow(n int64) {
	mustNotBeNegative("weight", n)
	for hasHeld(s.word.Load(), n) {
		if s.word.release(s.word.reload(), n) {
			return
		}
	}
	s.lock()
	if held := s.held; n > held {
		s.unlock()
		panic(fmt.Sprintf("semaphore: released more than held: %d of %d", n, held))
	}
	s.held -= n
	if s.held == 0 && s.drained != nil {
		defer close(s.drained) // once the word is published, or Stats would contradict Close
		s.drained = nil
	}
	s.serveLocked()
	s.unlock()
}

func (s *Weighted) fitsLocked(n int64) bool {
	return n == 0 || n <= s.limit.Load()-s.held
}

// takeLocked takes n for a newcomer who need not wait.
func (s *Weighted) takeLocked(n int64) bool {
	// A pause holds up only those who have weight, however many are queued.
	behind := s.q.Front() != nil && s.limit.Load() > 0
	if s.closed || behind || !s.fitsLocked(n) {
		return false
	}
	s.held += n
	return true
}

// hopelessLocked returns the reason, if there is one, why no wait can get n.
func (s *Weighted) hopelessLocked(n int64) error {
	if s.closed {
		return errClosed
	}
	if limit := s.limit.Load(); limit > 0 && n > limit {
		return fmt.Errorf("semaphore: %w: weight %d is above the limit of %d", sluice.ErrTooLarge, n, limit)
	}
	return nil
}

// refuseLocked returns the reason, if there is one, why a newcomer may not queue.
func (s *Weighted) refuseLocked(n int64) error {
	err := s.hopelessLocked(n)
	switch {
	case err != nil:
		return err
	case s.expiry.neverQueues():
		err = s.overloadLocked(noRoom, 0)
	case s.maxWaiters > 0 && s.q.Len() >= s.maxWaiters:
		err = s.overloadLocked(queueFull, 0)
	default:
		return nil
	}
	s.rejected.Add(1)
	return err
}

func (s *Weighted) overloadLocked(why reason, waited time.Duration) error {
	return &overloadError{why, waited, s.held, s.limit.Load(), s.q.Len()}
}

// judgeLocked settles the waiters whose outcome, after a Close or a new limit,
// no longer depends on their place.
func (s *Weighted) judgeLocked() {
	now := time.Since(s.epoch)
	for w := range s.q.All() {
		if err := s.hopelessLocked(w.Value); err != nil {
			s.q.Fail(w, now, err)
		} else if w.Value == 0 && s.limit.Load() == 0 {
			s.q.Grant(w, now)
		}
	}
}

// serveLocked settles waiters from the front, up to the first who must wait on.
func (s *Weighted) serveLocked() {
	if s.q.Front() == nil {
		return
	}
	now := time.Since(s.epoch)
	for w := s.q.Front(); w != nil; w = s.q.Front() {
		if left, why := s.expiry.left(now, w.Since); left <= 0 {
			if s.q.Fail(w, now, s.overloadLocked(why, now-w.Since)) {
				s.rejected.Add(1)
				s.expiry.expired(now, why)
			}
			continue
		}
		if !s.fitsLocked(w.Value) {
			return
		}
		if s.q.Grant(w, now) {
			s.held += w.Value
		}
	}
}

func (s *Weighted) setAlarmLocked(now time.Duration) {
	if left, _ := s.expiry.left(now, s.q.Front().Since); left != forever {
		s.q.SetAlarm(now, now+left, s.ring)
	}
}

// serve is what the alarm calls.
func (s *Weighted) serve() {
	s.lock()
	defer s.unlock()
	s.serveLocked()
	if s.q.Front() != nil {
		s.setAlarmLocked(time.Since(s.epoch))
	}
}

// leaveLocked removes a waiter whose context has ended. The queue calls it with
// its bare lock.
func (s *Weighted) leaveLocked(w *waitq.Waiter[int64]) {
	s.freezeLocked()
	s.q.Fail(w, time.Since(s.epoch), context.Canceled)
	s.serveLocked()
	s.publishLocked()
}
