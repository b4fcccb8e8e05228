package tokenbucket

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/waitq"
)

// A Bucket grants tokens at a bounded rate. Make one with [New]. Its methods are
// safe for concurrent use, and panic if given a negative number of tokens.
type Bucket struct {
	lane  atomic.Pointer[lane] // replaced only under the lock; holds the plan
	epoch time.Time
	config

	// q's lock guards the fields below it. Take it with lock, which also shuts
	// the lane.
	q        waitq.Queue[int]
	now      time.Duration // as read by lock
	level    level         // while the lane is shut
	queued   uint128       // the tokens that the waiters want
	credit   uint128       // from a late timer
	lapsesAt time.Duration // of the credit
	ring     func()        // what the alarm calls; kept so that waiting allocates nothing

	rejected atomic.Int64
}

var _ sluice.Pacer = (*Bucket)(nil)

// A Decision is the answer to a request for tokens that does not wait.
type Decision struct {
	// OK reports whether the tokens were taken.
	OK bool

	// Remaining is how many more could be taken at once: 0 in debt, in a pause
	// or behind waiters, and otherwise math.MaxInt at the rate [rate.Inf].
	Remaining int

	// RetryAfter is 0 if OK. Otherwise it is the time, rounded up, until the
	// same request can succeed if nobody else comes first. It is
	// [rate.InfDuration] if waiting cannot help.
	RetryAfter time.Duration
}

// Stats describes a [Bucket] at one moment.
type Stats struct {
	Rate     rate.Limit
	Burst    int64
	Tokens   float64       // the balance; negative in debt
	Paused   time.Duration // what is left of a pause
	Waiting  int64         // callers in the queue
	Rejected int64         // waits that failed with [sluice.ErrOverloaded]
	WaitTime time.Duration // the total of the finished waits
}

// New returns a full bucket that earns r tokens a second and holds up to burst.
//
// At the rate [rate.Inf] it grants any number of tokens, whatever the burst,
// except in a pause. At rate 0 it earns nothing. New panics if r is negative or
// NaN, or if burst is negative.
func New(r rate.Limit, burst int, opts ...Option) *Bucket {
	b := &Bucket{epoch: time.Now()}
	b.apply(opts)
	if b.maxKeys != 0 {
		panic("tokenbucket: WithMaxKeys applies only to a Keyed")
	}
	b.lane.Store(newLane(newPlan(r, burst), 0).open(level{}))
	return b
}

// Allow takes one token if it can do so at once, and reports whether it did. It
// never overtakes a waiter.
func (b *Bucket) Allow() bool {
	_, v := b.lane.Load().take(&b.epoch, 1)
	if v == undecided {
		return b.q.Len() == 0 && b.tryTakeSlow(1).OK
	}
	return v == granted
}

// TryTake takes n tokens if it can do so at once, and otherwise none. It never
// overtakes a waiter.
//
// TryTake(0) reads the balance. Like any other request, it is not OK in debt, in
// a pause or behind waiters.
func (b *Bucket) TryTake(n int) Decision {
	mustNotBeNegative("token count", n)
	l := b.lane.Load()
	lack, v := l.take(&b.epoch, n)
	if v == undecided {
		return b.tryTakeSlow(n)
	}
	lv := level{lack: uint128{lo: lack}}
	return lv.decision(&l.plan, 0, n, uint128{}, v == granted)
}

// Wait is WaitN(ctx, 1).
func (b *Bucket) Wait(ctx context.Context) error { return b.WaitN(ctx, 1) }

// WaitN waits until it can take n tokens. Waiters are served in the order they
// came. WaitN(ctx, 0) waits out any debt or pause.
//
// A call that fails takes nothing, and those behind it move up. It fails with:
//   - ctx.Err(), if ctx ends before the tokens are granted;
//   - [sluice.ErrTooLarge], if n is above the burst, or comes to be;
//   - [sluice.ErrOverloaded], at once, if the queue is at its cap;
//   - an error that matches both ErrOverloaded and [context.DeadlineExceeded],
//     at once, if the waiters ahead, the debt and any pause leave no hope of
//     being served before ctx's deadline.
//
// With the last two, [sluice.RetryAfter] tells how long the wait would have been.
// At rate 0 that is unknown: the caller waits for [Bucket.SetRate] or
// [Bucket.Refund], even if it has a deadline.
func (b *Bucket) WaitN(ctx context.Context, n int) error {
	mustNotBeNegative("token count", n)
	if err := ctx.Err(); err != nil {
		return err
	}
	if _, v := b.lane.Load().take(&b.epoch, n); v == granted {
		return nil
	}
	w, err := b.join(newRequest(ctx, n))
	if w == nil {
		return err
	}
	_, waited, err := b.q.Wait(ctx, w, b.leaveLocked)
	waitq.Report(b.onWait, waited, err, func() { b.Refund(n) })
	return err
}

// Charge takes n tokens whether or not they are there, for work that cost more
// than was taken for it. The bucket may go into debt, which it earns back before
// it grants anything more.
func (b *Bucket) Charge(n int) {
	mustNotBeNegative("token count", n)
	p := b.lock()
	b.level.charge(p, n)
	b.unlock()
}

// Refund gives back n tokens, for work that cost less than was taken for it.
// What would raise the balance above the burst is dropped.
func (b *Bucket) Refund(n int) {
	mustNotBeNegative("token count", n)
	p := b.lock()
	b.level.refund(p, n)
	b.unlock()
}

// SetRate changes the rate and the burst, for those who are waiting too. The
// bucket keeps its debt, its pause, and its tokens up to the new burst. Waiters
// who want more than that fail with [sluice.ErrTooLarge]. It panics as [New] does.
func (b *Bucket) SetRate(r rate.Limit, burst int) {
	to := newPlan(r, burst)
	from := b.lock()
	defer b.unlock()
	if to == *from {
		return
	}
	b.level.convert(from, &to)
	b.credit = uint128{}
	b.lane.Store(newLane(to, b.now))
	if !to.unlimited() && (from.unlimited() || to.burst < from.burst) {
		for w := range b.q.All() {
			if to.tooLarge(w.Value) {
				b.failLocked(w, errTooLarge(w.Value, burst))
			}
		}
	}
}

// PauseFor grants nothing for d, to waiters or to newcomers: call it when the far
// side says to back off. It empties the bucket, which keeps any debt and earns
// nothing meanwhile, so work resumes at the steady rate and not in a surge.
//
// A pause never shortens one that is under way. If d is not positive, PauseFor
// does nothing.
func (b *Bucket) PauseFor(d time.Duration) {
	if d <= 0 {
		return
	}
	p := b.lock()
	b.level.pause(p, b.now, d)
	b.credit = uint128{}
	b.unlock()
}

// Resume ends a pause, if there is one. The bucket starts earning again.
func (b *Bucket) Resume() {
	b.lock()
	b.level.resume(b.now)
	b.unlock()
}

// Stats returns the bucket's present state and its totals.
func (b *Bucket) Stats() Stats {
	l := b.lane.Load()
	if w := l.word.Load(); w != shut {
		return b.stats(&l.plan, l.level(w), time.Since(b.epoch), 0)
	}
	p := b.lock()
	defer b.unlock()
	return b.stats(p, b.level, b.now, b.q.Len())
}

func (b *Bucket) stats(p *plan, lv level, now time.Duration, waiting int) Stats {
	lv.advance(p, now)
	return Stats{
		Rate:     p.rate,
		Burst:    int64(p.burst),
		Tokens:   lv.tokens(p),
		Paused:   lv.at - now,
		Waiting:  int64(waiting),
		Rejected: b.rejected.Load(),
		WaitTime: b.q.WaitTime(),
	}
}
