package pool

import (
	"sync/atomic"
	"time"
)

// Stats describes a [Pool]. While it is in use, the fields may come from
// slightly different moments.
type Stats struct {
	Limit int64 // the present MaxSize

	// Each resource that is alive counts in one of these five.
	InUse    int64 // with a caller; may exceed a Limit that was lowered
	Idle     int64
	Creating int64 // calls of New under way
	Checking int64 // being checked for queued callers
	Closing  int64

	Waiting  int64         // callers in the queue
	Waits    int64         // callers who have had to queue, those waiting included
	WaitTime time.Duration // the total of all waits that have ended, in any way
	Rejected int64         // calls that the pool refused with [sluice.ErrOverloaded]

	Created int64 // resources that New has made
	Closed  int64 // resources closed, for whatever reason

	// Three of the reasons for closing. Each counts as soon as it applies, so
	// Expired includes resources that are still on their last loan.
	IdledOut int64 // MaxIdleTime passed
	Expired  int64 // MaxLifetime passed
	Leaked   int64 // the garbage collector found the lease
}

// counts are read without the lock, and the first four are written only under
// it. The fast path keeps none: what is in use is whatever is live and nowhere else.
type counts struct {
	limit, creating, closing atomic.Int64
	live                     atomic.Int64 // in use, idle or being checked

	rejected, created, closed, idledOut, expired, leaked atomic.Int64
}

// Stats returns the present figures. It takes no lock, and is cheap enough to
// call on every request.
func (p *Pool[T]) Stats() Stats {
	c := &p.counts
	idle := p.idle.len()
	return Stats{
		Limit:    c.limit.Load(),
		InUse:    p.inUse(idle),
		Idle:     idle,
		Creating: c.creating.Load(),
		Checking: p.q.checking.Load(),
		Closing:  c.closing.Load(),
		Waiting:  int64(p.q.Len()),
		Waits:    p.q.waits.Load(),
		WaitTime: p.q.WaitTime(),
		Rejected: c.rejected.Load(),
		Created:  c.created.Load(),
		Closed:   c.closed.Load(),
		IdledOut: c.idledOut.Load(),
		Expired:  c.expired.Load(),
		Leaked:   c.leaked.Load(),
	}
}

func (p *Pool[T]) inUse(idle int64) int64 {
	return max(p.counts.live.Load()-p.q.checking.Load()-idle, 0)
}

// alive counts all that fills a slot.
func (p *Pool[T]) alive() int64 {
	return p.counts.creating.Load() + p.counts.live.Load() + p.counts.closing.Load()
}

// surplus is how far the live resources are above the limit, or below it.
func (p *Pool[T]) surplus() int64 { return p.counts.live.Load() - p.counts.limit.Load() }
