package pool

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// A Pool lends resources of type T. Its methods are safe for concurrent use.
// Its timers keep it alive, so [Pool.Close] it when done.
type Pool[T any] struct {
	idle stack[T]

	// Fixed by New.
	hooks Hooks[T]
	cfg   Config
	epoch time.Time // of the pool's clock

	failedChecks atomic.Uint64 // each makes every resource due for a check

	// ctx is that of New and of background checks, and ends with Close. It is set
	// before the first call of New, and then fixed.
	ctx context.Context

	// q's lock guards these, but see counts. Take it with lock, which also stops
	// the fast path. Those that are seldom used come last, to keep what every
	// handover reads off the cache lines of q, which every handover writes.
	maker   maker
	shedder shedder
	closed  bool
	counts  counts
	cancel  context.CancelFunc
	ring    func()        // expireWaiters, bound once so that the alarm allocates nothing
	sweeper *time.Timer   // runs while there are resources
	drained chan struct{} // what Close waits on, while anything is alive
	q       queue[T]
}

// New returns an empty pool, and starts making its [Config.MinIdle] spares. It
// fails only if hooks or cfg are invalid, with an error that names the field.
func New[T any](hooks Hooks[T], cfg Config) (*Pool[T], error) {
	if hooks.New == nil {
		return nil, errors.New("pool: Hooks.New is required")
	}
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	cfg.setDefaults()

	p := &Pool[T]{hooks: hooks, cfg: cfg, epoch: time.Now()}
	p.counts.limit.Store(int64(cfg.MaxSize))
	if cfg.MinIdle > 0 {
		p.lock()
		defer p.unlock() // starts the spares
	}
	return p, nil
}

func (p *Pool[T]) now() time.Duration { return time.Since(p.epoch) }

// Do lends a resource to fn, and ends the loan in every case. It returns the
// error of [Pool.Acquire] or of fn.
//
// If fn fails, the resource is checked before its next loan, whatever
// [Config.CheckAfter] says. If fn panics, or fails after ctx has ended, it may
// have left the resource in mid-conversation, so the resource is closed.
func (p *Pool[T]) Do(ctx context.Context, fn func(context.Context, T) error) error {
	l, err := p.Acquire(ctx)
	if err != nil {
		return err
	}
	defer l.Discard() // no effect after Release
	r := l.anchor.r
	if err = fn(ctx, r.value); err != nil {
		if endOf(ctx) != nil {
			return err
		}
		r.checkAt = 0
	}
	l.Release()
	return err
}

// SetMaxSize changes [Config.MaxSize], for those already waiting too. Of a
// surplus, idle resources are closed at once and the rest as they return. It
// panics if n is below 1.
func (p *Pool[T]) SetMaxSize(n int) {
	if n < 1 {
		panic(fmt.Sprintf("pool: the size must be at least 1, not %d", n))
	}
	p.lock()
	defer p.unlock()
	p.counts.limit.Store(int64(n))
	if surplus := p.surplus(); surplus > 0 {
		p.retireIdleLocked(func(_ *resource[T], height int64) bool { return height <= surplus })
	}
}

// RetireAll sees to it that no present resource is lent again, nor any that is
// being made. Idle ones are closed at once and the rest as they return. Call it
// when the far side has moved, as after a failover or a change of password. If
// New was failing, the next attempt needs no pause.
func (p *Pool[T]) RetireAll() {
	p.lock()
	defer p.unlock()
	p.retireAllLocked()
}

// Close fails all waiters and later callers with [sluice.ErrClosed], closes the
// idle resources, and waits until the rest have returned and all are closed.
//
// The pool closes whatever the state of ctx. If ctx ends first, Close says how
// many leases are out, in an error that matches ctx.Err(). Their resources are
// closed when they return. Close may be called again, to wait some more.
func (p *Pool[T]) Close(ctx context.Context) error {
	p.lock()
	p.closed = true
	if p.ctx == nil { // nothing was ever made, so nobody waits
		p.unlock()
		return nil
	}
	p.failWaitersLocked(errClosed)
	p.retireAllLocked()
	if p.drained == nil {
		p.drained = make(chan struct{})
	}
	drained := p.drained
	p.unlock()
	p.cancel()

	select {
	case <-drained:
		return nil
	case <-ctx.Done():
	}
	p.lock()
	s, alive := p.Stats(), p.alive()
	p.unlock()
	if alive == 0 {
		return nil
	}
	return fmt.Errorf("pool: closed with %d still in use (%d being made, %d being checked, %d being closed): %w",
		s.InUse, s.Creating, s.Checking, s.Closing, ctx.Err())
}
