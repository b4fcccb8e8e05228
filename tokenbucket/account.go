package tokenbucket

import (
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// An account is the bucket of one key, guarded by its shard's lock. It is a bare
// level until somebody has to wait. From then until the key is forgotten, a whole
// Bucket stands in for it, whose lock is taken after the shard's.
//
// The methods expect that the level has been advanced to now.
type account struct {
	level level // unused once there is a bucket
	*terms
	askAt time.Duration // when to ask for the key's limit again
}

// terms are shared among the accounts that have the same plan and no bucket.
type terms struct {
	plan   plan
	bucket *Bucket
	asking bool // whether a timer will ask for the key's limit on behalf of its waiters
}

func (a *account) tryTake(now time.Duration, n int) Decision {
	if a.bucket != nil {
		return a.bucket.TryTake(n)
	}
	ok := a.level.spend(&a.plan, now, a.plan.price(n))
	return a.level.decision(&a.plan, now, n, uint128{}, ok)
}

// join is [Bucket.join]. It makes a bucket only for a caller who will queue.
func (a *account) join(now time.Duration, r request, epoch time.Time, maxWaiters int) (*waitq.Waiter[int], error) {
	if a.bucket == nil {
		if a.plan.tooLarge(r.n) {
			return nil, errTooLarge(r.n, a.plan.burst)
		}
		if a.level.spend(&a.plan, now, a.plan.price(r.n)) {
			return nil, nil
		}
		if err := r.refusal(&a.plan, a.level, now, uint128{}, 0, maxWaiters); err != nil {
			return nil, err
		}
		b := &Bucket{epoch: epoch, config: config{maxWaiters: maxWaiters}, level: a.level}
		b.lane.Store(newLane(a.plan, now))
		a.terms = &terms{plan: a.plan, bucket: b}
	}
	return a.bucket.join(r)
}

func (a *account) charge(n int) {
	if a.bucket != nil {
		a.bucket.Charge(n)
		return
	}
	a.level.charge(&a.plan, n)
}

func (a *account) refund(n int) {
	if a.bucket != nil {
		a.bucket.Refund(n)
		return
	}
	a.level.refund(&a.plan, n)
}

func (a *account) pause(now, d time.Duration) {
	if a.bucket != nil {
		a.bucket.PauseFor(d)
		return
	}
	a.level.pause(&a.plan, now, d)
}

// setTerms moves the account to the shared terms t.
func (a *account) setTerms(now time.Duration, t *terms) {
	switch {
	case a.fullAt(now) <= now:
		// It might as well have been forgotten, and so starts afresh.
		a.level, a.terms = level{at: now}, t
	case a.bucket != nil:
		a.plan = t.plan
		a.bucket.SetRate(t.plan.rate, t.plan.burst)
	default:
		a.level.convert(&a.plan, &t.plan)
		a.terms = t
	}
}

// fullAt returns a time before which the account will not be full, short of a
// refund or a new plan. If that is no later than now, it is full and has no
// waiters. The level need not have been advanced.
func (a *account) fullAt(now time.Duration) time.Duration {
	b := a.bucket
	if b == nil {
		return a.level.fullAt(&a.plan)
	}
	p := b.lock()
	defer b.unlock()
	switch {
	case b.level.full(b.now): // and so lock has served everyone
		return now
	case !b.credit.isZero(): // which may yet pay off a debt
		return b.now + 1
	}
	return b.level.fullAt(p)
}
