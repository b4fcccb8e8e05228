package sqlpool

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/pooldefault"
	"github.com/sluice/sluice/pool"
)

// A lender is the connector that database/sql sees. Its Connect borrows a
// session from the pool, and closing the result gives it back.
//
// Every loan is checked first. For a session that has been idle the pool does
// that, as it knows how to outwait a ping that hangs. One in steady use needs no
// ping, and its borrower checks it: while callers queue, the pool would start a
// goroutine for each check, which costs a fast query a tenth of its throughput.
type lender struct {
	options
	source      driver.Connector
	pool        *pool.Pool[*session]
	front       front
	pingAfter   time.Duration
	hookTimeout time.Duration
	maxWait     time.Duration

	failedChecks atomic.Uint64 // each makes every session due for a ping
	migrations   atomic.Uint64 // each outdates every cached statement

	// Close waits for the sessions that no borrower holds, and only for those.
	unlent  atomic.Int64
	settled atomic.Pointer[context.CancelFunc] // set by Close; called when unlent is 0
}

func newLender(source driver.Connector, cfg pool.Config, o options) (*lender, error) {
	l := &lender{
		options:     o,
		source:      source,
		pingAfter:   cmp.Or(cfg.CheckAfter, time.Second),
		hookTimeout: cmp.Or(cfg.HookTimeout, pooldefault.HookTimeout),
		maxWait:     cmp.Or(cfg.MaxWait, pooldefault.MaxWait),
	}
	cfg.CheckAfter = min(l.pingAfter, pgxPingsAfter/2)
	var err error
	l.pool, err = pool.New(pool.Hooks[*session]{New: l.dial, Check: l.checkIdle, Close: l.hangUp}, cfg)
	if err != nil {
		return nil, err
	}
	l.front.open(l)
	return l, nil
}

func (l *lender) Driver() driver.Driver { return l.source.Driver() }

func (l *lender) Connect(ctx context.Context) (driver.Conn, error) {
	if err := l.front.admit(ctx); err != nil {
		return nil, err
	}
	start := time.Now()
	lease, err := l.pool.Acquire(ctx)
	for err == nil && !l.vet(ctx, lease, start) {
		lease, err = l.acquireAgain(ctx, start)
	}
	if err != nil {
		return nil, err
	}
	l.addUnlent(-1)
	return &loan{lender: l, lease: lease, session: lease.Value()}, nil
}

// vet reports whether a caller who came at start may have the lease. If not, it
// has been discarded.
func (l *lender) vet(ctx context.Context, lease pool.Lease[*session], start time.Time) (fit bool) {
	s := lease.Value()
	if s.checkedIdle {
		s.checkedIdle = false
		if !s.lastCheck.Before(start) {
			return true
		}
	}
	defer func() {
		if !fit { // or the driver panicked
			lease.Discard()
		}
	}()
	now := time.Now()
	left := l.maxWait - now.Sub(start)
	bounded := s.checkCtx.Begin(ctx, now, min(l.hookTimeout, left))
	err := l.check(bounded, s, now)
	s.checkCtx = bounded.End()
	// Under overload callers are near their deadlines. If a ping that they cut
	// short had the others pinged, it would go on to close every connection.
	if err != nil && ctx.Err() == nil && time.Since(now) < left {
		l.failedChecks.Add(1)
	}
	return err == nil
}

// acquireAgain waits for no longer than is left of MaxWait.
func (l *lender) acquireAgain(ctx context.Context, start time.Time) (pool.Lease[*session], error) {
	late := fmt.Errorf("sqlpool: %w: no live connection within %v", sluice.ErrOverloaded, l.maxWait)
	bounded, cancel := context.WithTimeoutCause(ctx, l.maxWait-time.Since(start), late)
	defer cancel()
	lease, err := l.pool.Acquire(bounded)
	if err != nil && errors.Is(context.Cause(bounded), late) {
		err = late
	}
	return lease, err
}

// Close is called by the Close of database/sql.
func (l *lender) Close() error {
	l.front.close()
	ctx, cancel := context.WithTimeout(context.Background(), l.hookTimeout)
	defer cancel()
	l.settled.Store(&cancel)
	l.addUnlent(0)
	_ = l.pool.Close(ctx) // it fails only to say that some are still borrowed
	return closeConnector(l.source)
}

func (l *lender) addUnlent(n int64) {
	if l.unlent.Add(n) == 0 {
		if settled := l.settled.Load(); settled != nil {
			(*settled)()
		}
	}
}

func closeConnector(c driver.Connector) error {
	if c, ok := c.(io.Closer); ok {
		return c.Close()
	}
	return nil
}

func (l *lender) dial(ctx context.Context) (s *session, err error) {
	l.addUnlent(1)
	defer func() {
		if s == nil {
			l.addUnlent(-1)
		}
	}()
	if s, err = openSession(ctx, l.source, &l.options); err != nil {
		// The pool passes this on to callers, and database/sql would answer
		// ErrBadConn by queueing them twice more.
		return nil, final(err)
	}
	s.failedChecks = l.failedChecks.Load()
	return s, nil
}

// checkIdle is the pool's Check.
func (l *lender) checkIdle(ctx context.Context, s *session) error {
	s.checkedIdle = true
	err := l.check(ctx, s, time.Now())
	if err != nil {
		l.failedChecks.Add(1)
	}
	return err
}

func (l *lender) check(ctx context.Context, s *session, now time.Time) error {
	if failed := l.failedChecks.Load(); s.failedChecks != failed {
		s.failedChecks, s.doubted = failed, true
	}
	return s.check(ctx, now, l.pingAfter)
}

func (l *lender) hangUp(_ context.Context, s *session) error {
	defer l.addUnlent(-1)
	s.close()
	return nil
}

// final returns err in a form that database/sql will not retry.
func final(err error) error {
	if errors.Is(err, driver.ErrBadConn) {
		return errors.New(err.Error())
	}
	return err
}
