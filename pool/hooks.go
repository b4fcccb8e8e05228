package pool

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file runs Check and Reset. Whatever way a hook ends, by an error, a panic
// or Goexit, a deferred call gives its resource a next owner.

// checkInline runs Check on the caller's goroutine, and reports whether r
// passed. If not, r has been retired.
func (p *Pool[T]) checkInline(ctx context.Context, r *resource[T], deadline time.Duration) (passed bool) {
	defer func() {
		if !passed {
			p.failedChecks.Add(1)
			p.retire(r)
		}
	}()
	err := r.call(ctx, p.hooks.Check, deadline)
	if err != nil {
		p.logUnlessCutShort(ctx, "Check", err)
	}
	return err == nil
}

// startCheck has r checked on the waiters' behalf, and then offered again.
// No waiter is tied to the check, so one that hangs holds up nobody whom another
// resource could serve.
func (p *Pool[T]) startCheck(r *resource[T]) {
	if r.checkForQueue == nil {
		r.checkForQueue = func() { p.checkForQueue(r) }
	}
	p.q.checking.Add(1)
	go r.checkForQueue()
}

func (p *Pool[T]) checkForQueue(r *resource[T]) {
	guard(func() error {
		return r.call(p.ctx, p.hooks.Check, waitq.Later(p.now(), p.cfg.HookTimeout))
	}, func(err error) {
		p.logUnlessCutShort(p.ctx, "Check", err)
		now := p.now()
		p.lock()
		defer p.unlock()
		p.q.checking.Add(-1)
		if err != nil {
			p.failedChecks.Add(1)
			p.discardLocked(r, now)
			return
		}
		p.trust(r, now)
		p.offerLocked(r, now, false)
	})
}

// reset runs Reset, and reports whether it succeeded. If not, r has been retired.
func (p *Pool[T]) reset(r *resource[T]) (clean bool) {
	defer func() {
		if !clean {
			p.discard(r)
		}
	}()
	err := r.call(context.Background(), p.hooks.Reset, waitq.Later(p.now(), p.cfg.HookTimeout))
	p.logFailure("Reset", err)
	return err == nil
}

// call runs a hook on r's value, with a deadline on the pool's clock.
func (r *resource[T]) call(parent context.Context, hook func(context.Context, T) error, deadline time.Duration) error {
	ctx := r.hookCtx.Begin(parent, r.pool.epoch, deadline)
	defer func() { r.hookCtx = ctx.End() }()
	return hook(ctx, r.value)
}

// guard runs a hook on one of the pool's goroutines, where a panic would end
// the program, and then calls done with its outcome.
func guard(hook func() error, done func(error)) {
	err := errGoexit
	defer func() {
		if v := recover(); v != nil {
			err = &panicError{v, debug.Stack()}
		}
		done(err)
	}()
	err = hook()
}

func (p *Pool[T]) logger() *slog.Logger { return cmp.Or(p.cfg.Logger, slog.Default()) }

// logFailure logs err, unless that is nil.
func (p *Pool[T]) logFailure(hook string, err error) {
	if err == nil {
		return
	}
	if e, ok := errors.AsType[*panicError](err); ok {
		p.logger().Error("pool: hook panicked", "hook", hook, "error", err, "stack", string(e.stack))
	} else {
		p.logger().Warn("pool: hook failed", "hook", hook, "error", err)
	}
}

// logUnlessCutShort leaves out the error of a hook that was told to stop.
func (p *Pool[T]) logUnlessCutShort(parent context.Context, hook string, err error) {
	if _, panicked := errors.AsType[*panicError](err); panicked || !errors.Is(parent.Err(), context.Canceled) {
		p.logFailure(hook, err)
	}
}
