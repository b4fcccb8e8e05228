package pool

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

// maker is the state of the calls of New. The pool's lock guards it.
//
// No attempt belongs to a caller. The pool only keeps as many under way as
// there are waiters and missing spares, and offers what comes to whoever is first.
type maker struct {
	era      uint64        // advanced by RetireAll and Close, which disown the attempts under way
	expected int64         // attempts of this era that are under way and not overdue
	backoff  time.Duration // the last pause; 0 unless New is failing
	pause    *time.Timer   // nil unless one is running

	failure atomic.Pointer[error] // the last, while New is failing; read without the lock
}

// An attempt is one call of New.
type attempt struct {
	era     uint64
	isRetry bool // it began while New was failing
	counted bool // in maker.expected, if its era lasts
}

func (m *maker) failing() bool { return m.backoff > 0 }

func (m *maker) forgetFailure() {
	if m.pause != nil {
		m.pause.Stop()
	}
	m.backoff, m.pause = 0, nil
	m.failure.Store(nil)
}

func (m *maker) disownAttempts() {
	m.era++
	m.expected = 0
	m.forgetFailure()
}

// stopExpecting reports whether the pool was still counting on a.
func (m *maker) stopExpecting(a *attempt) bool {
	if !a.counted || a.era != m.era {
		return false
	}
	a.counted = false
	m.expected--
	return true
}

// growLocked starts the attempts that are needed and allowed. It returns how
// many resources must stay idle for no more to be needed, or 0 if no more are allowed.
func (p *Pool[T]) growLocked() (reserve int64) {
	m := &p.maker
	if m.failing() && p.surplus() >= 0 {
		m.forgetFailure() // no attempt will come to clear it
	}
	for p.mayCreateLocked() {
		reserve = int64(p.cfg.MinIdle) - m.expected
		if max(int64(p.cfg.MinIdle)-p.idle.len(), 0)+int64(p.q.Len()) <= m.expected {
			return max(reserve, 0)
		}
		if p.ctx == nil {
			p.ctx, p.cancel = context.WithCancel(context.Background())
		}
		m.expected++
		p.counts.creating.Add(1)
		go p.create(&attempt{era: m.era, isRetry: m.failing(), counted: true})
	}
	return 0
}

func (p *Pool[T]) mayCreateLocked() bool {
	m := &p.maker
	return p.alive() < p.counts.limit.Load() &&
		p.counts.creating.Load() < int64(p.cfg.MaxCreating) &&
		(!m.failing() || m.pause == nil && m.expected == 0)
}

func (p *Pool[T]) create(a *attempt) {
	// A New that ignores its context must not keep the pool from trying again.
	overdue := time.AfterFunc(patience(p.cfg.NewTimeout), func() {
		err := fmt.Errorf("still running after its timeout of %v: %w", p.cfg.NewTimeout, context.DeadlineExceeded)
		p.logFailure("New", err)
		p.lock()
		defer p.unlock()
		p.failedLocked(a, err)
	})
	var value T
	guard(func() (err error) {
		ctx, cancel := context.WithTimeout(p.ctx, p.cfg.NewTimeout)
		defer cancel()
		value, err = p.hooks.New(ctx)
		return err
	}, func(err error) {
		overdue.Stop()
		p.logUnlessCutShort(p.ctx, "New", err)
		p.lock()
		defer p.unlock()
		p.counts.creating.Add(-1)
		if err != nil {
			p.failedLocked(a, err)
		} else {
			p.madeLocked(a, value)
		}
	})
}

func (p *Pool[T]) madeLocked(a *attempt, value T) {
	now := p.now()
	r := p.adoptLocked(value, now)
	if a.era != p.maker.era {
		p.retireLocked(r)
		return
	}
	p.maker.stopExpecting(a)
	p.maker.forgetFailure()
	p.offerLocked(r, now, false)
}

func (p *Pool[T]) failedLocked(a *attempt, err error) {
	m := &p.maker
	if !m.stopExpecting(a) {
		return
	}
	err = fmt.Errorf("New failed: %w", err)
	m.failure.Store(&err)
	// Attempts that began together and fail together are one failure.
	if a.isRetry || !m.failing() {
		m.backoff = nextBackoff(m.backoff)
	}
	p.pauseLocked()
	if m.expected == 0 && p.counts.live.Load() == 0 {
		p.failWaitersLocked(fmt.Errorf("pool: %w", err))
	}
}

func (p *Pool[T]) pauseLocked() {
	m := &p.maker
	if m.pause != nil {
		m.pause.Stop()
	}
	var pause *time.Timer
	pause = time.AfterFunc(m.backoff, func() {
		p.lock()
		defer p.unlock()
		if m.pause == pause { // or it was stopped too late
			m.pause = nil
		}
	})
	m.pause = pause
}
