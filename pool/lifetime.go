package pool

import (
	"context"
	"io"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file brings resources into the pool and takes them out. Invariant: a
// resource leaves through forgetLocked, at the hands of its one owner, so it is
// closed or detached exactly once.

// adoptLocked makes value a live resource, which the caller owns.
func (p *Pool[T]) adoptLocked(value T, now time.Duration) *resource[T] {
	lifetime := drawLifetime(p.cfg.MaxLifetime)
	r := &resource[T]{pool: p, value: value, expiresAt: waitq.Later(now, lifetime), seenAt: now}
	p.trust(r, now)
	p.idle.enrolLocked(r)
	p.guardAgainstLeaksLocked(r)
	r.expiry = time.AfterFunc(lifetime, func() { p.expire(r) })
	p.counts.created.Add(1)
	if p.counts.live.Add(1) == 1 {
		p.sweepLaterLocked()
	}
	return r
}

// forgetLocked frees r's slot and returns its value. It empties r, since ended
// leases still point to that.
func (p *Pool[T]) forgetLocked(r *resource[T]) (value T) {
	r.retired.Store(true)
	r.expiry.Stop()
	r.cleanup.Stop()
	p.idle.forgetLocked(r)
	if p.counts.live.Add(-1) == 0 {
		p.sweeper.Stop()
	}
	value, r.value = r.value, value
	return value
}

func (p *Pool[T]) retire(r *resource[T]) {
	p.lock()
	defer p.unlock()
	p.retireLocked(r)
}

// retireLocked takes r from its owner and has it closed.
func (p *Pool[T]) retireLocked(r *resource[T]) {
	value := p.forgetLocked(r)
	if _, isCloser := any(value).(io.Closer); p.hooks.Close == nil && !isCloser {
		p.counts.closed.Add(1)
		return
	}
	p.counts.closing.Add(1)
	go guard(func() error { return p.close(value) }, func(err error) {
		p.logFailure("Close", err)
		p.lock()
		defer p.unlock()
		p.counts.closing.Add(-1)
		p.counts.closed.Add(1)
	})
}

func (p *Pool[T]) close(value T) error {
	if p.hooks.Close == nil {
		return any(value).(io.Closer).Close()
	}
	ctx, cancel := context.WithTimeout(context.Background(), p.cfg.HookTimeout)
	defer cancel()
	return p.hooks.Close(ctx, value)
}

// retireIdleLocked retires the idle resources that unwanted picks, and counts them.
func (p *Pool[T]) retireIdleLocked(unwanted func(r *resource[T], height int64) bool) int64 {
	removed := p.idle.removeLocked(unwanted)
	for _, r := range removed {
		p.retireLocked(r)
	}
	return int64(len(removed))
}

func (p *Pool[T]) retireAllLocked() {
	p.maker.disownAttempts()
	for r := range p.idle.enrolledLocked() {
		r.retired.Store(true)
	}
	p.retireIdleLocked(func(*resource[T], int64) bool { return true })
}

// expire runs at the end of r's lifetime. It lets Release do without a clock.
// Acquire does not rely on it, since timers are late after the process was frozen.
func (p *Pool[T]) expire(r *resource[T]) {
	p.lock()
	defer p.unlock()
	p.markExpiredLocked(r)
	p.retireIdleLocked(func(idle *resource[T], _ int64) bool { return idle == r })
}

func (p *Pool[T]) markExpiredLocked(r *resource[T]) {
	if !r.retired.Swap(true) {
		p.counts.expired.Add(1)
	}
}

// sweep runs once every MaxIdleTime. It closes the resources that an earlier
// sweep saw idle and that have not been lent since, which again spares Release
// a clock.
func (p *Pool[T]) sweep() {
	p.lock()
	defer p.unlock()
	now, excess := p.now(), p.idle.len()-int64(p.cfg.MinIdle)
	p.counts.idledOut.Add(p.retireIdleLocked(func(r *resource[T], height int64) bool {
		if serial := r.serial.Load(); serial != r.seenSerial {
			r.seenSerial, r.seenAt = serial, now
		}
		return height <= excess && now-r.seenAt >= p.cfg.MaxIdleTime
	}))
	if p.counts.live.Load() > 0 {
		p.sweepLaterLocked()
	}
}

func (p *Pool[T]) sweepLaterLocked() {
	if p.sweeper == nil {
		p.sweeper = time.AfterFunc(p.cfg.MaxIdleTime, p.sweep)
	} else {
		p.sweeper.Reset(p.cfg.MaxIdleTime)
	}
}
