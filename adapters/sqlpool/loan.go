package sqlpool

import (
	"context"
	"database/sql/driver"
	"errors"

	"github.com/sluice/sluice/pool"
)

// A loan is what database/sql takes for a connection: one borrower's use of a
// session. It notes what the borrower may leave behind, and Close undoes that.
//
// database/sql makes every call on a loan, and on its statements and
// transactions, under one lock. Those that come after Close find session nil, so
// they cannot reach the next borrower.
type loan struct {
	lender  *lender
	lease   pool.Lease[*session]
	session *session

	effects effect
	stmts   *stmt // those that hold a prepared statement, newest first
	skipped bool  // the driver declined a query, so the next Prepare is for that

	calling   bool // the driver has not returned; still so at Close, it panicked
	broken    bool
	validated bool // database/sql asked IsValid, which it skips after an ErrBadConn
}

var (
	_ contextConn              = (*loan)(nil)
	_ driver.ExecerContext     = (*loan)(nil)
	_ driver.QueryerContext    = (*loan)(nil)
	_ driver.NamedValueChecker = (*loan)(nil)
	_ driver.Pinger            = (*loan)(nil)
	_ driver.SessionResetter   = (*loan)(nil)
	_ driver.Validator         = (*loan)(nil)
)

var errReturned = errors.New("sqlpool: the connection has gone back to the pool")

// enter comes before each call to the driver, and leave after it.
func (l *loan) enter(ctx context.Context) error {
	if l.session == nil {
		return errReturned
	}
	if err := ctx.Err(); err != nil {
		return err // pgx would blame the connection
	}
	l.broken = l.broken || l.calling
	l.calling, l.skipped = true, false
	return nil
}

func (l *loan) leave(ctx context.Context, err error) {
	l.calling = false
	switch {
	case err == nil:
	case errors.Is(err, driver.ErrSkip):
		l.skipped = true
	case errors.Is(err, driver.ErrBadConn):
		l.broken = true
	case ctx.Err() != nil:
		l.session.doubted = true
	}
}

// judge returns the effect of query on this loan's session.
func (l *loan) judge(query string) effect {
	e := l.session.verdicts.effectOf(l.session.dialect, query)
	if e&changesSession != 0 && l.lender.trusted != nil && l.lender.trusted(query) {
		e &^= changesSession
	}
	return e
}

// note records the effect of a statement. One that failed may have run in part.
func (l *loan) note(e effect, err error) {
	if e == endsTx && err == nil {
		l.effects &^= opensTx
	}
	if e&changesSchema != 0 {
		l.lender.migrations.Add(1)
	}
	l.effects |= e
}

// ran is leave for a query that was not prepared.
func (l *loan) ran(ctx context.Context, query string, err error) {
	l.leave(ctx, err)
	if l.skipped {
		return
	}
	l.note(l.judge(query), err)
	if err != nil {
		// pgx runs a query on the prepared statement with the same text.
		l.retireIf(l.session.named.drop(query))
	}
}

// retireIf has the session replaced if tidying it up gave an error.
func (l *loan) retireIf(err error) {
	if err != nil {
		l.effects |= changesSession
	}
}

func (l *loan) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (res driver.Result, err error) {
	if err := l.enter(ctx); err != nil {
		return nil, err
	}
	err = driver.ErrSkip
	if c, ok := l.session.conn.(driver.ExecerContext); ok {
		res, err = c.ExecContext(ctx, query, args)
	}
	l.ran(ctx, query, err)
	return res, err
}

func (l *loan) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (rows driver.Rows, err error) {
	if err := l.enter(ctx); err != nil {
		return nil, err
	}
	err = driver.ErrSkip
	if c, ok := l.session.conn.(driver.QueryerContext); ok {
		rows, err = c.QueryContext(ctx, query, args)
	}
	open := l.effects & opensTx
	l.ran(ctx, query, err)
	l.effects |= open // a driver may put a COMMIT off until its rows are read
	return rows, err
}

func (l *loan) Ping(ctx context.Context) error {
	if err := l.enter(ctx); err != nil {
		return err
	}
	err := l.session.ping(ctx)
	l.leave(ctx, err)
	return err
}

func (l *loan) CheckNamedValue(v *driver.NamedValue) error {
	if l.session == nil {
		return errReturned
	}
	if c, ok := l.session.conn.(driver.NamedValueChecker); ok {
		return c.CheckNamedValue(v)
	}
	return driver.ErrSkip
}

func (l *loan) Begin() (driver.Tx, error) { return l.BeginTx(context.Background(), driver.TxOptions{}) }

func (l *loan) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	if err := l.enter(ctx); err != nil {
		return nil, err
	}
	inner, err := l.session.conn.BeginTx(ctx, opts)
	l.leave(ctx, err)
	l.note(opensTx, err)
	if err != nil {
		return nil, err
	}
	return &tx{l, inner}, nil
}

type tx struct {
	loan  *loan
	inner driver.Tx
}

func (t *tx) Commit() error   { return t.end(driver.Tx.Commit) }
func (t *tx) Rollback() error { return t.end(driver.Tx.Rollback) }

func (t *tx) end(how func(driver.Tx) error) error {
	ctx := context.Background()
	if err := t.loan.enter(ctx); err != nil {
		return err
	}
	err := how(t.inner)
	t.loan.leave(ctx, err)
	t.loan.note(endsTx, err)
	return err
}

// IsValid always says no. That makes database/sql close the loan, where it might
// otherwise keep it idle or pass it to another caller.
func (l *loan) IsValid() bool {
	l.validated = true
	return false
}

// ResetSession is never called, since no loan is reused. Without it, database/sql
// would condemn the connection of a transaction whose context ends.
func (l *loan) ResetSession(context.Context) error { return nil }

// Close gives the session back, or has it replaced. Neither is the borrower's
// concern, so it returns no error.
func (l *loan) Close() error {
	if l.session == nil {
		return nil
	}
	l.lender.addUnlent(1)
	defer func() {
		l.lease.Discard() // unless released, and also if the driver panics
		l.session, l.lease = nil, pool.Lease[*session]{}
	}()
	if l.restore() {
		l.lease.Release()
	}
	return nil
}

// restore reports whether the session is fit to be lent again.
func (l *loan) restore() bool {
	s := l.session
	for l.stmts != nil {
		l.retireIf(l.stmts.release())
	}
	if l.effects&changesSchema != 0 {
		l.lender.migrations.Add(1) // others see the change only once it is committed
	}
	if l.broken || l.calling || !l.validated || !s.valid() {
		return false
	}
	// Closing would roll back too, but only after the borrower had moved on.
	// In a session that has changed, even a COMMIT may have opened a transaction.
	if s.inTransaction(l.effects&(opensTx|changesSession) != 0) {
		ctx, cancel := context.WithTimeout(context.Background(), l.lender.hookTimeout)
		defer cancel()
		if s.rollback(ctx) != nil {
			return false
		}
	}
	return l.effects&changesSession == 0
}
