package pool

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/lazyctx"
)

// A resource is one value that New made, and what the pool knows about it.
//
// Invariant: it has one owner at a time: the idle stack, a caller, or a
// goroutine that checks or closes it. A lease owns it while their serials
// match, and gives it up by the one swap that advances the serial.
type resource[T any] struct {
	serial  atomic.Uint64 // how many loans have ended
	link    atomic.Uint64 // its place in the idle stack
	retired atomic.Bool   // not to be lent again; set under the lock

	// Fixed when it joins the pool.
	id        uint32
	pool      *Pool[T]
	expiresAt time.Duration
	watch     *watch // nil without LeakAfter

	// The owner's.
	anchor        *anchor[T]    // nil during a loan
	checkAt       time.Duration // when it is due for a check
	failedChecks  uint64        // the pool's count, when it was last trusted
	lateLoanEnds  time.Duration // its holder's deadline, if the queue took half its time; or Never
	hookCtx       *lazyctx.Reusable
	checkForQueue func() // made once, so that starting it allocates nothing
	value         T

	// Guarded by the pool's lock.
	expiry     *time.Timer
	cleanup    runtime.Cleanup
	seenSerial uint64        // its serial at seenAt,
	seenAt     time.Duration // the first sweep that found it so
}

// A Lease is the loan of one resource. End it with Release, Discard or Detach,
// from any goroutine, and keep it until then: see the package documentation.
//
// A Lease is a small value, and its copies are the same lease. The zero Lease
// has already ended.
type Lease[T any] struct {
	anchor *anchor[T]
	serial uint64
}

func (r *resource[T]) lend() Lease[T] {
	l := Lease[T]{r.anchor, r.serial.Load()}
	r.anchor = nil
	if r.watch != nil {
		r.watch.start()
	}
	return l
}

// end returns the resource to the one call that ends the lease, and nil to all others.
func (l Lease[T]) end() *resource[T] {
	if !l.active() {
		return nil
	}
	r := l.anchor.r
	if !r.serial.CompareAndSwap(l.serial, l.serial+1) {
		return nil
	}
	r.anchor = l.anchor
	if r.watch != nil {
		r.watch.stop()
	}
	return r
}

func (l Lease[T]) active() bool { return l.anchor != nil && l.anchor.r.serial.Load() == l.serial }

// Value returns the resource. It panics if the lease has ended.
func (l Lease[T]) Value() T {
	if !l.active() {
		panic("pool: Value of a lease that has ended")
	}
	value := l.anchor.r.value
	runtime.KeepAlive(l.anchor) // or the pool could be closing the value as it is read
	return value
}

// Release runs [Hooks.Reset] and gives the resource back. On a lease that has
// ended it has no effect, even if the resource has been lent again.
func (l Lease[T]) Release() {
	r := l.end()
	if r == nil {
		return
	}
	p := r.pool
	if p.hooks.Reset != nil && !p.reset(r) {
		return
	}
	if p.cfg.MaxUses > 0 && l.serial+1 >= uint64(p.cfg.MaxUses) {
		p.retire(r)
	} else if !p.idle.push(r) {
		p.handOver(r)
	}
}

// Discard has the resource closed, and does not wait for that. Use it for one
// that is broken. On a lease that has ended it has no effect, so a deferred
// Release may follow it.
func (l Lease[T]) Discard() {
	if r := l.end(); r != nil {
		r.pool.discard(r)
	}
}

// Detach ends the lease and gives the resource to the caller for good. The pool
// frees its slot and will not close it. Detach panics if the lease has ended.
func (l Lease[T]) Detach() T {
	r := l.end()
	if r == nil {
		panic("pool: Detach of a lease that has ended")
	}
	r.pool.lock()
	defer r.pool.unlock()
	return r.pool.forgetLocked(r)
}
