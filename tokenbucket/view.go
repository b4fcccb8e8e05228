package tokenbucket

import (
	"sync/atomic"
	"time"
)

// This file lets a caller see a Bucket without writing to it, which is all that
// Stats and a refusal need.
//
// Invariant: a notice that is up shows the desk as it was last unlocked, and lapses
// before time alone can give the desk work to do. None is up while the lane is
// open. So whoever reads one comes before the holder of the lock, if there is one.

// A view is a bucket at one moment.
type view struct {
	plan    *plan
	now     time.Duration
	level   level
	waiting int
	queued  uint128 // the tokens that the waiters want
}

func (v *view) refuses(n int) bool {
	lv := v.level
	return v.waiting > 0 || !lv.spend(v.plan, v.now, v.plan.price(n))
}

func (v *view) decision(n int, ok bool) Decision {
	return v.level.decision(v.plan, v.now, n, v.queued.times(v.plan.cost), ok)
}

// look fills in v. It fails if the lane is changing hands, or if the desk has
// work to do, such as a waiter whose turn has come.
func (b *Bucket) look(v *view) bool {
	l, until := b.currentLane(), forever
	if w := l.word.Load(); w != shut {
		v.plan, v.level = &l.plan, l.level(w)
	} else if d := b.desk.Load(); d != nil {
		var whole bool
		if until, whole = d.notice.read(v); !whole {
			d.q.Lock() // waits for the writer, without becoming the next
			until, _ = d.notice.read(v)
			d.q.Unlock()
		}
	} else {
		return false
	}
	if v.now = b.clock.now(); v.now >= until {
		return false
	}
	v.level.advance(v.plan, v.now)
	return true
}

// A notice is a view that is written under the desk's lock and read without it.
type notice struct {
	version atomic.Uint64 // odd while the rest is being written
	until   atomic.Uint64 // when time alone may make it wrong; 0 if it is not up
	plan    atomic.Pointer[plan]
	barred  atomic.Uint64 // until, if waiters or a pause bar newcomers, or else 0; good whatever the version

	lackHi, lackLo, at, waiting, queuedHi, queuedLo atomic.Uint64
}

func (n *notice) post(v *view, until time.Duration) {
	n.version.Add(1)
	if n.plan.Load() != v.plan {
		n.plan.Store(v.plan)
	}
	update(&n.until, uint64(until))
	update(&n.lackHi, v.level.lack.hi)
	update(&n.lackLo, v.level.lack.lo)
	update(&n.at, uint64(v.level.at))
	update(&n.waiting, uint64(v.waiting))
	update(&n.queuedHi, v.queued.hi)
	update(&n.queuedLo, v.queued.lo)
	if v.waiting > 0 || v.level.paused(v.now) {
		update(&n.barred, uint64(until))
	} else {
		update(&n.barred, 0)
	}
	n.version.Add(1)
}

func (n *notice) withdraw() {
	update(&n.until, 0)
	update(&n.barred, 0)
}

// read fills in v, but for its time, and reports whether no post came between.
func (n *notice) read(v *view) (until time.Duration, whole bool) {
	version := n.version.Load()
	until = time.Duration(n.until.Load())
	v.plan = n.plan.Load()
	v.level = level{uint128{n.lackHi.Load(), n.lackLo.Load()}, time.Duration(n.at.Load())}
	v.waiting = int(n.waiting.Load())
	v.queued = uint128{n.queuedHi.Load(), n.queuedLo.Load()}
	return until, version%2 == 0 && n.version.Load() == version
}

// update spares the store if it can, which costs many times what a load does.
func update(x *atomic.Uint64, value uint64) {
	if x.Load() != value {
		x.Store(value)
	}
}
