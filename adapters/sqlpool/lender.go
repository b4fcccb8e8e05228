package sqlpool

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/pool"
)

// A lender is the connector that database/sql sees. Its Connect borrows a
// session from the pool, and closing the result gives it back.
type lender struct {
	options
	source      driver.Connector
	pool        *pool.Pool[*session]
	front       front
	pingAfter   time.Duration
	hookTimeout time.Duration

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
		hookTimeout: cmp.Or(cfg.HookTimeout, 2*time.Second),
	}
	cfg.CheckAfter = 0 // check decides when to ping
	var err error
	l.pool, err = pool.New(pool.Hooks[*session]{New: l.dial, Check: l.check, Close: l.hangUp}, cfg)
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
	lease, err := l.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	l.addUnlent(-1)
	return &loan{lender: l, lease: lease, session: lease.Value()}, nil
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

func (l *lender) check(ctx context.Context, s *session) error {
	failed := l.failedChecks.Load()
	if s.failedChecks != failed {
		s.failedChecks, s.doubted = failed, true
	}
	err := s.check(ctx, l.pingAfter)
	if err != nil {
		l.failedChecks.Add(1)
	}
	return err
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
