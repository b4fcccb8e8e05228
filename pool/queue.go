package pool

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file is the slow path. Invariant: whenever the lock is free, everything
// that may be made is being made, and the alarm is set no later than the first
// waiter's expiry, which is the earliest. Resources are idle while callers wait
// only if all those callers are wary, and a new one can be made for them.

// A queue is all that a handover writes.
type queue[T any] struct {
	waitq.Queue[request[T]]
	waits    atomic.Int64
	checking atomic.Int64 // resources being checked for the waiters
}

type request[T any] struct {
	deadline time.Duration // its context's, or Never
	granted  *resource[T]
}

// lock takes the lock and stops the fast path.
func (p *Pool[T]) lock() {
	p.q.Lock()
	p.idle.freeze()
}

func (p *Pool[T]) unlock() {
	p.settleLocked()
	p.q.Unlock()
}

// settleLocked restores the invariant after any change, and restarts the fast
// path if that can do without the lock.
func (p *Pool[T]) settleLocked() {
	if p.closed {
		if p.drained != nil && p.alive() == 0 {
			close(p.drained)
			p.drained = nil
		}
		return
	}
	if p.q.Front() != nil && !p.idle.plainlyEmpty() && (p.maker.failing() || p.surplus() >= 0) {
		p.offerIdleLocked()
	}
	reserve := p.growLocked()
	if p.q.Front() == nil && p.surplus() <= 0 {
		p.idle.thaw(reserve)
	}
}

// takeLocked takes an idle resource for a caller who need not wait.
func (p *Pool[T]) takeLocked() *resource[T] {
	if p.q.Front() != nil {
		return nil
	}
	return p.idle.popLocked()
}

// takeOrWait returns an idle resource, which is yet to be vetted, or queues for
// one that is ready to lend.
func (p *Pool[T]) takeOrWait(ctx context.Context, c *caller) (r *resource[T], queued bool, err error) {
	done, deadline := ctx.Done(), p.deadlineOf(ctx)
	p.lock()
	if !c.wary {
		r = p.takeLocked()
	}
	if r == nil {
		err = p.refuseLocked(c)
	}
	if r != nil || err != nil {
		p.unlock()
		return r, false, err
	}
	w := p.enqueueLocked(done, deadline, c)
	p.unlock()

	req, waited, err := p.q.Wait(ctx, w, p.leaveLocked)
	if r = req.granted; r != nil && pastHalfway(c.start, c.start+waited, deadline) {
		r.lateLoanEnds = deadline
	}
	if err != nil && err == ctx.Err() { //nolint:errorlint // The queue gives it bare, and New's error may wrap the same.
		e := p.diagnose(err, waited)
		e.waiting++ // as the queue was when this caller left it
		err = e
	}
	waitq.Report(p.cfg.OnWait, waited, err, func() { p.offer(r) })
	return r, true, err
}

// refuseLocked returns the reason, if there is one, why c may not queue.
func (p *Pool[T]) refuseLocked(c *caller) error {
	if p.closed {
		return errClosed
	}
	n := &p.counts
	if !c.letDown && queueIsFull(int64(p.cfg.MaxWaiters), int64(p.q.Len()), n.limit.Load(), p.inUse(p.idle.len())) {
		n.rejected.Add(1)
		return p.diagnose(errQueueFull, 0)
	}
	return nil
}

func (p *Pool[T]) enqueueLocked(done <-chan struct{}, deadline time.Duration, c *caller) *waitq.Waiter[request[T]] {
	if p.q.Front() == nil {
		p.shedder.sawEmptyQueue(c.now)
	}
	// The clock was read before the lock was taken, so two callers may join a
	// little out of order. The second then expires late by as little.
	w := p.q.Push(done, request[T]{deadline: deadline}, c.start)
	if c.letDown {
		p.q.Backdate(w, c.start)
	}
	p.q.waits.Add(1)
	if p.q.Front() == w {
		p.setAlarmLocked(c.now)
	}
	if !c.wary {
		p.offerIdleLocked()
	}
	return w
}

// leaveLocked removes a waiter whose context has ended. The queue calls it with
// its bare lock, but the fast path is stopped while anyone waits.
func (p *Pool[T]) leaveLocked(w *waitq.Waiter[request[T]]) {
	p.q.Fail(w, p.now(), context.Canceled)
	p.settleLocked()
}

// handOver is offer for a resource whose loan has ended. If every loan is checked,
// somebody waits and nobody is to be shed, offer would only start the check, and
// that needs neither the lock nor the clock. Should any of this change meanwhile,
// it is as if that had happened during the check, whose end offers r again.
func (p *Pool[T]) handOver(r *resource[T]) {
	checksEveryLoan := p.hooks.Check != nil && p.cfg.CheckAfter == 0
	if checksEveryLoan && p.q.Len() > 0 && !p.shedder.on.Load() && !r.retired.Load() && p.surplus() <= 0 {
		p.startCheck(r)
	} else {
		p.offer(r)
	}
}

// offer takes a resource from its owner.
func (p *Pool[T]) offer(r *resource[T]) {
	now := p.now()
	p.lock()
	p.offerLocked(r, now, p.due(r, now))
	p.unlock()
}

// offerLocked finds r its next owner: the closer, a checker, the first waiter
// or the idle stack.
func (p *Pool[T]) offerLocked(r *resource[T], now time.Duration, due bool) {
	if now >= r.expiresAt {
		p.markExpiredLocked(r)
	}
	if r.retired.Load() || p.surplus() > 0 {
		p.retireLocked(r)
		return
	}
	for w := p.firstLocked(now); w != nil; w = p.firstLocked(now) {
		if due {
			p.startCheck(r)
			return
		}
		if p.q.Grant(w, now) {
			p.trust(r, now)
			w.Value.granted = r
			return
		}
	}
	p.idle.pushLocked(r)
}

// offerIdleLocked offers the waiters every idle resource. There are any only
// after a check timed out, when each is in doubt and may hang, so they are
// checked side by side and the first to pass is the first lent.
func (p *Pool[T]) offerIdleLocked() {
	for p.q.Front() != nil && !p.idle.plainlyEmpty() {
		r, now := p.idle.popLocked(), p.now()
		p.offerLocked(r, now, p.due(r, now))
	}
}

// firstLocked fails the waiters whose time is up, and returns the first of the rest.
func (p *Pool[T]) firstLocked(now time.Duration) *waitq.Waiter[request[T]] {
	for {
		w := p.q.Front()
		var cause error
		switch {
		case w == nil:
			return nil
		case now-w.Since >= p.cfg.MaxWait:
			cause = errWaitedTooLong
		case p.shedder.on.Load() && p.q.Len() > 1 && pastHalfway(w.Since, now, w.Value.deadline):
			cause = errShed
		default:
			return w
		}
		if p.q.Fail(w, now, p.diagnose(cause, now-w.Since)) {
			p.counts.rejected.Add(1)
		}
	}
}

// expireWaiters is what the alarm calls. A handover leaves the alarm alone,
// since to ring early now and then is cheaper than to move it every time.
func (p *Pool[T]) expireWaiters() {
	p.lock()
	defer p.unlock()
	if now := p.now(); p.firstLocked(now) != nil {
		p.setAlarmLocked(now)
	}
}

func (p *Pool[T]) setAlarmLocked(now time.Duration) {
	if at := waitq.Later(p.q.Front().Since, p.cfg.MaxWait); at != Never {
		if p.ring == nil {
			p.ring = p.expireWaiters
		}
		p.q.SetAlarm(now, at, p.ring)
	}
}

func (p *Pool[T]) failWaitersLocked(err error) {
	now := p.now()
	for w := range p.q.All() {
		p.q.Fail(w, now, err)
	}
}
