package tokenbucket

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file is a Bucket's slow path. Invariant: whenever the lock is free and
// callers wait, the lane is shut, no waiter wants more than the burst, and the
// alarm is set for when the first can be served. Waiters hold no tokens, so there
// is nothing to undo when one leaves.

// maxLateness bounds both the credit for a late timer and how long it lasts.
const maxLateness = 5 * time.Millisecond

// lock takes the lock and brings the bucket up to date. It returns the plan.
func (b *Bucket) lock() *plan {
	b.q.Lock()
	p := b.advanceLocked()
	b.serveLocked(p) // those whose turn has come go before whatever the holder does
	return p
}

// unlock acts on whatever changed under the lock.
func (b *Bucket) unlock() {
	b.settleLocked()
	b.q.Unlock()
}

func (b *Bucket) advanceLocked() *plan {
	l := b.lane.Load()
	if l.word.Load() != shut { // only the lock's holder shuts or opens it
		b.level = l.level(l.word.Swap(shut))
	}
	// Read after the swap, the clock is no older than any grant by the lane.
	b.now = time.Since(b.epoch)
	p := &l.plan
	if b.now >= b.lapsesAt {
		b.credit = uint128{}
	}
	if spilt := b.level.advance(p, b.now); b.q.Front() != nil && !spilt.isZero() {
		// The first waiter's turn came no later than the bucket filled, so
		// nothing would have spilt had the alarm been punctual.
		b.credit, b.lapsesAt = b.credit.plus(spilt).atMost(p.earnings(maxLateness)), waitq.Later(b.now, maxLateness)
	}
	return p
}

func (b *Bucket) settleLocked() {
	l := b.lane.Load()
	p := &l.plan
	b.serveLocked(p)
	if w := b.q.Front(); w != nil {
		b.q.SetAlarm(b.now, waitq.Later(b.now, b.creditedLocked().delay(p, b.now, p.price(w.Value))), b.ring)
	} else if b.credit.isZero() && !b.level.paused(b.now) {
		if next := l.open(b.level); next != l {
			b.lane.Store(next)
		}
	}
}

// creditedLocked returns the level as a waiter sees it. Should the credit lapse
// first, the waiter's alarm comes early and is set again.
func (b *Bucket) creditedLocked() level { return level{b.level.lack.minus(b.credit), b.level.at} }

// serveLocked grants tokens from the front, up to the first who must wait on.
func (b *Bucket) serveLocked(p *plan) {
	for w := b.q.Front(); w != nil; w = b.q.Front() {
		lv, credit := b.level, b.credit
		if !b.spendLocked(p, w.Value) {
			return
		}
		b.queued = b.queued.minus(uint128{lo: uint64(w.Value)})
		if !b.q.Grant(w, b.now) {
			b.level, b.credit = lv, credit
		}
	}
}

// spendLocked takes n tokens for a caller of WaitN. The credit goes first, since
// it lapses: on any debt, and then on the tokens.
func (b *Bucket) spendLocked(p *plan, n int) bool {
	price, debt := p.price(n), b.level.debt(p)
	b.level.lack, b.credit = b.level.lack.minus(debt.atMost(b.credit)), b.credit.minus(debt)
	if !b.level.spend(p, b.now, price.minus(b.credit)) {
		return false
	}
	b.credit = b.credit.minus(price)
	return true
}

func (b *Bucket) failLocked(w *waitq.Waiter[int], err error) {
	b.queued = b.queued.minus(uint128{lo: uint64(w.Value)})
	b.q.Fail(w, b.now, err)
}

func (b *Bucket) failAll(err error) {
	b.lock()
	defer b.unlock()
	for w := range b.q.All() {
		b.failLocked(w, err)
	}
}

// leaveLocked removes a waiter whose context has ended. The queue calls it with
// its bare lock.
func (b *Bucket) leaveLocked(w *waitq.Waiter[int]) {
	b.advanceLocked()
	b.failLocked(w, context.Canceled)
	b.settleLocked()
}

func (b *Bucket) tryTakeSlow(n int) Decision {
	p := b.lock()
	defer b.unlock()
	ok := b.q.Front() == nil && b.level.spend(p, b.now, p.price(n))
	return b.level.decision(p, b.now, n, b.queued.times(p.cost), ok)
}

// A request is a call of WaitN. It holds what is needed of the context, which
// may be the user's code and so is not asked under a lock.
type request struct {
	n        int
	done     <-chan struct{}
	patience time.Duration // until the deadline, or forever
}

func newRequest(ctx context.Context, n int) request {
	r := request{n, ctx.Done(), forever}
	if deadline, ok := ctx.Deadline(); ok {
		r.patience = time.Until(deadline)
	}
	return r
}

// join queues r and returns its place, unless it can be served or refused at once.
func (b *Bucket) join(r request) (*waitq.Waiter[int], error) {
	p := b.lock()
	defer b.unlock()
	if p.tooLarge(r.n) {
		return nil, errTooLarge(r.n, p.burst)
	}
	if b.q.Front() == nil && b.spendLocked(p, r.n) {
		return nil, nil
	}
	if err := r.refusal(p, b.creditedLocked(), b.now, b.queued, b.q.Len(), b.maxWaiters); err != nil {
		b.rejected.Add(1)
		return nil, err
	}
	b.queued = b.queued.plus(uint128{lo: uint64(r.n)})
	if b.ring == nil {
		b.ring = func() {
			b.lock()
			b.unlock()
		}
	}
	return b.q.Push(r.done, r.n, b.now), nil
}

// refusal returns the reason, if there is one, why r may not queue behind
// waiters who want queued tokens in all.
func (r request) refusal(p *plan, lv level, now time.Duration, queued uint128, waiters, maxWaiters int) error {
	delay := lv.delay(p, now, queued.times(p.cost).plus(p.price(r.n)))
	certain := delay
	if p.earnsNothing() {
		certain = lv.at - now // a new rate may come at any time, but ends no pause
	}
	switch {
	case r.patience != forever && certain >= r.patience:
		return (&overloadError{pastDeadline, certain, r.patience, waiters}).withDelay()
	case maxWaiters > 0 && waiters >= maxWaiters:
		return (&overloadError{why: queueFull, delay: delay, count: waiters}).withDelay()
	}
	return nil
}
