package tokenbucket

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file is a Bucket's slow path. Invariant: whenever the lock is free and
// callers wait, the lane is shut, no waiter wants more than the burst, and the
// alarm is set for when the first can be served. Waiters hold no tokens, so there
// is nothing to undo when one leaves.

// maxLateness bounds both the credit for a late timer and how long it lasts.
const maxLateness = 5 * time.Millisecond

// A desk is where a Bucket's callers go when its lane cannot serve them. A
// bucket that is given options has one from the start, to hold them.
type desk struct {
	bucket *Bucket
	config

	// q's lock guards the fields below it. Take it with [Bucket.lock], which also
	// shuts the lane.
	q        waitq.Queue[int]
	view                   // as of the last locking
	credit   uint128       // from a late timer
	lapsesAt time.Duration // of the credit
	ring     func()        // what the alarm calls; kept so that waiting allocates nothing

	notice   notice
	rejected atomic.Int64
}

// lock takes the lock and brings the bucket up to date.
func (b *Bucket) lock() *desk {
	if b.desk.Load() == nil {
		b.desk.CompareAndSwap(nil, &desk{bucket: b})
	}
	d := b.desk.Load()
	d.q.Lock()
	d.advanceLocked()
	d.serveLocked() // those whose turn has come go before whatever the holder does
	return d
}

// unlock acts on whatever changed under the lock.
func (d *desk) unlock() {
	d.settleLocked()
	d.q.Unlock()
}

func (d *desk) advanceLocked() {
	l := d.bucket.currentLane()
	if l.word.Load() != shut {
		d.level = l.level(l.word.Swap(shut))
	}
	// Read after the swap, the clock is no older than any grant by the lane.
	d.plan, d.now = &l.plan, d.bucket.clock.now()
	if d.now >= d.lapsesAt {
		d.credit = uint128{}
	}
	if spilt := d.level.advance(d.plan, d.now); d.q.Front() != nil && !spilt.isZero() {
		// The first waiter's turn came no later than the bucket filled, so
		// nothing would have spilt had the alarm been punctual.
		d.credit, d.lapsesAt = d.credit.plus(spilt).atMost(d.plan.earnings(maxLateness)), waitq.Later(d.now, maxLateness)
	}
}

// settleLocked opens the lane, or else posts how things stand and until when.
func (d *desk) settleLocked() {
	d.serveLocked()
	l, until := d.bucket.lane.Load(), forever
	switch w := d.q.Front(); {
	case w != nil:
		until = waitq.Later(d.now, d.creditedLocked().delay(d.plan, d.now, d.plan.price(w.Value)))
		d.q.SetAlarm(d.now, until, d.ring)
	case !d.credit.isZero():
		until = d.lapsesAt
	case d.level.paused(d.now):
		until = d.level.at
	case l.fits(d.level, d.now):
		if !l.covers(d.now) {
			l = d.changeLaneLocked(d.plan)
		}
		d.notice.withdraw()
		l.word.Store(l.encode(d.level))
		return
	}
	d.notice.post(&d.view, until)
}

func (d *desk) changeLaneLocked(p *plan) *lane {
	l := newLane(p, d.now)
	d.bucket.lane.Store(l)
	d.plan = &l.plan
	return l
}

// creditedLocked returns the level as a waiter sees it. Should the credit lapse
// first, the waiter's alarm comes early and is set again.
func (d *desk) creditedLocked() level { return level{d.level.lack.minus(d.credit), d.level.at} }

// serveLocked grants tokens from the front, up to the first who must wait on.
func (d *desk) serveLocked() {
	for w := d.q.Front(); w != nil; w = d.q.Front() {
		lv, credit := d.level, d.credit
		if !d.spendLocked(w.Value) {
			return
		}
		d.dequeueLocked(w.Value)
		if !d.q.Grant(w, d.now) {
			d.level, d.credit = lv, credit
		}
	}
}

// spendLocked takes n tokens for a caller of WaitN. The credit goes first, since
// it lapses: on any debt, and then on the tokens.
func (d *desk) spendLocked(n int) bool {
	price, debt := d.plan.price(n), d.level.debt(d.plan)
	d.level.lack, d.credit = d.level.lack.minus(debt.atMost(d.credit)), d.credit.minus(debt)
	if !d.level.spend(d.plan, d.now, price.minus(d.credit)) {
		return false
	}
	d.credit = d.credit.minus(price)
	return true
}

func (d *desk) dequeueLocked(n int) {
	d.waiting, d.queued = d.waiting-1, d.queued.minus(uint128{lo: uint64(n)})
}

func (d *desk) failLocked(w *waitq.Waiter[int], err error) {
	d.dequeueLocked(w.Value)
	d.q.Fail(w, d.now, err)
}

func (b *Bucket) failAll(err error) {
	d := b.lock()
	defer d.unlock()
	for w := range d.q.All() {
		d.failLocked(w, err)
	}
}

// await blocks until w, which came from join, is served or fails.
func (b *Bucket) await(ctx context.Context, w *waitq.Waiter[int]) (time.Duration, error) {
	d := b.desk.Load()
	_, waited, err := d.q.Wait(ctx, w, d.leaveLocked)
	return waited, err
}

// leaveLocked removes a waiter whose context has ended. The queue calls it with
// its bare lock.
func (d *desk) leaveLocked(w *waitq.Waiter[int]) {
	d.advanceLocked()
	d.failLocked(w, context.Canceled)
	d.settleLocked()
}

// hasWaiters needs no lock.
func (b *Bucket) hasWaiters() bool {
	d := b.desk.Load()
	return d != nil && d.q.Len() > 0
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
	d := b.lock()
	defer d.unlock()
	if d.plan.tooLarge(r.n) {
		return nil, errTooLarge(r.n, d.plan.burst)
	}
	if d.q.Front() == nil && d.spendLocked(r.n) {
		return nil, nil
	}
	if err := r.refusal(d.plan, d.creditedLocked(), d.now, d.queued, d.waiting, d.maxWaiters); err != nil {
		d.rejected.Add(1)
		return nil, err
	}
	d.waiting, d.queued = d.waiting+1, d.queued.plus(uint128{lo: uint64(r.n)})
	if d.ring == nil {
		d.ring = func() { b.lock().unlock() }
	}
	return d.q.Push(r.done, r.n, d.now), nil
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
