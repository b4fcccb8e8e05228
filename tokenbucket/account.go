package tokenbucket

import (
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// An account is the bucket of one key, as the holder of its shard's lock sees it.
// It is a bare level until somebody has to wait. From then until the key is
// forgotten, a whole Bucket stands in for it, whose lock is taken after the shard's.
//
// The methods that change it expect that the level has been advanced to now.
type account struct {
	plan   *plan
	level  level // unused once there is a bucket
	bucket *standIn
}

// A standIn grants tokens only under the shard's lock or to its waiters, so that
// one which is found full can be dropped.
type standIn struct {
	Bucket
	asking bool // whether a timer will ask for the key's limit on behalf of its waiters
}

// look is [Bucket.look]. It needs no lock on an account that nobody changes.
func (a *account) look(c *clock, v *view) bool {
	if a.bucket != nil {
		return a.bucket.look(v)
	}
	*v = view{plan: a.plan, level: a.level, now: c.now()}
	v.level.advance(v.plan, v.now)
	return true
}

func (a *account) tryTake(now time.Duration, n int) Decision {
	if a.bucket != nil {
		return a.bucket.TryTake(n)
	}
	ok := a.level.spend(a.plan, now, a.plan.price(n))
	return a.level.decision(a.plan, now, n, uint128{}, ok)
}

// join is [Bucket.join]. It makes a bucket only for a caller who will queue.
func (a *account) join(c *clock, now time.Duration, r request, maxWaiters int) (*waitq.Waiter[int], error) {
	if a.bucket == nil {
		if a.plan.tooLarge(r.n) {
			return nil, errTooLarge(r.n, a.plan.burst)
		}
		if a.level.spend(a.plan, now, a.plan.price(r.n)) {
			return nil, nil
		}
		if err := r.refusal(a.plan, a.level, now, uint128{}, 0, maxWaiters); err != nil {
			return nil, err
		}
		b := new(standIn)
		b.clock.follow(c)
		b.lane.Store(newLane(a.plan, now))
		b.desk.Store(&desk{bucket: &b.Bucket, config: config{maxWaiters: maxWaiters}, view: view{level: a.level}})
		a.bucket = b
	}
	return a.bucket.join(r)
}

func (a *account) charge(n int) {
	if a.bucket != nil {
		a.bucket.Charge(n)
		return
	}
	a.level.charge(a.plan, n)
}

func (a *account) refund(n int) {
	if a.bucket != nil {
		a.bucket.Refund(n)
		return
	}
	a.level.refund(a.plan, n)
}

func (a *account) pause(now, d time.Duration) {
	if a.bucket != nil {
		a.bucket.PauseFor(d)
		return
	}
	a.level.pause(a.plan, now, d)
}

func (a *account) setPlan(now time.Duration, p *plan) {
	switch {
	case a.fullAt() <= now:
		// It might as well have been forgotten, and so starts afresh.
		a.level, a.bucket = level{at: now}, nil
	case a.bucket != nil:
		a.bucket.SetRate(p.rate, p.burst)
	default:
		a.level.convert(a.plan, p)
	}
	a.plan = p
}

// fullAt returns a time before which the account will not be full, short of a
// refund or a new plan. If that had come before the call, the account is full and
// has no waiters. The level need not have been advanced.
func (a *account) fullAt() time.Duration {
	if a.bucket == nil {
		return a.level.fullAt(a.plan)
	}
	d := a.bucket.lock()
	defer d.unlock()
	switch {
	case d.level.full(d.now): // and so lock has served everyone
		return 0
	case !d.credit.isZero(): // which may yet pay off a debt
		return d.now + 1
	}
	return d.level.fullAt(d.plan)
}
