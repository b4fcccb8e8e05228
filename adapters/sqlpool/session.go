package sqlpool

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/lazyctx"
)

// A session is one real connection. It has one holder at a time, a loan or the
// pool, so nothing in it is locked. Whenever the pool has it, it is outside any
// transaction and set up as WithInit left it.
type session struct {
	conn     contextConn
	pgx      *pgxConn // nil with any other driver
	dialect  dialect
	verdicts verdicts

	// Statements that the program prepared, and those that database/sql prepared
	// to run a single query. Apart, the second kind cannot push out the first.
	named, oneOffs stmtCache

	checkCtx     *lazyctx.Reusable
	lastCheck    time.Time
	checkedIdle  bool   // the pool made that check, and no loan has followed
	doubted      bool   // ping before the next loan, however recent the last
	failedChecks uint64 // the lender's count at the last check
	migrations   uint64 // the lender's count when the caches were last emptied
}

// contextConn is the least that a driver must offer.
type contextConn interface {
	driver.Conn
	driver.ConnPrepareContext
	driver.ConnBeginTx
}

const maxOneOffs = 16

func openSession(ctx context.Context, source driver.Connector, o *options) (*session, error) {
	raw, err := source.Connect(ctx)
	if err != nil {
		return nil, err
	}
	ready := false
	defer func() {
		if !ready {
			raw.Close()
		}
	}()
	conn, ok := raw.(contextConn)
	if !ok {
		return nil, fmt.Errorf("sqlpool: the driver's %T lacks PrepareContext or BeginTx", raw)
	}

	s := &session{conn: conn, pgx: asPgx(conn)}
	for i, statement := range o.init {
		if err := s.exec(ctx, statement); err != nil {
			// The text stays out of the error, since it may hold a key.
			return nil, fmt.Errorf("sqlpool: statement %d of WithInit: %w", i+1, err)
		}
	}
	if s.dialect, err = s.askDialect(ctx); err != nil {
		return nil, err
	}
	if len(o.init) > 0 && s.inTransaction(true) {
		// Otherwise the first borrower would inherit one that they began. A
		// server that is not recognized may object to a needless ROLLBACK.
		if err := s.rollback(ctx); err != nil && s.dialect.family != standard {
			return nil, fmt.Errorf("sqlpool: rollback after WithInit: %w", err)
		}
	}
	if s.dialect.family != standard { // elsewhere, closing a statement may be what sends it
		s.named.limit, s.oneOffs.limit = o.statements, min(o.statements, maxOneOffs)
	}
	// pgx pings on its first reset, which should not fall to a borrower.
	if err := s.reset(ctx); err != nil {
		return nil, fmt.Errorf("sqlpool: new connection: %w", err)
	}
	s.lastCheck, ready = time.Now(), true
	return s, nil
}

var errInvalid = errors.New("sqlpool: the driver has given up on the connection")

// check runs before every loan.
func (s *session) check(ctx context.Context, now time.Time, pingAfter time.Duration) error {
	idle := now.Sub(s.lastCheck)
	due := s.doubted || idle >= pingAfter && (s.pgx == nil || idle <= pgxPingsAfter)
	s.lastCheck, s.doubted = now, false

	if !s.valid() {
		return errInvalid
	}
	if err := s.reset(ctx); err != nil {
		return err
	}
	// Unasked bytes are most often the server's farewell, but may be a notice.
	if due || s.pgx != nil && s.pgx.readable() {
		return s.ping(ctx)
	}
	return nil
}

func (s *session) valid() bool {
	if v, ok := s.conn.(driver.Validator); ok {
		return v.IsValid()
	}
	return s.pgx == nil || !s.pgx.IsClosed()
}

func (s *session) reset(ctx context.Context) error {
	if r, ok := s.conn.(driver.SessionResetter); ok {
		return r.ResetSession(ctx)
	}
	return nil
}

func (s *session) ping(ctx context.Context) error {
	if p, ok := s.conn.(driver.Pinger); ok {
		return p.Ping(ctx)
	}
	return nil
}

// inTransaction reports whether a rollback is called for. suspected says that the
// statements sent may have left a transaction open.
func (s *session) inTransaction(suspected bool) bool {
	if s.pgx != nil {
		return s.pgx.TxStatus() != 'I'
	}
	return suspected || s.dialect.alwaysInTx
}

// rollback ends the transaction, if there is one.
func (s *session) rollback(ctx context.Context) error {
	switch s.dialect.family {
	case mysql:
		return s.exec(ctx, "ROLLBACK AND NO CHAIN NO RELEASE") // whatever completion_type says
	case sqlite:
		// ROLLBACK fails outside a transaction. This opens one if there is none.
		if err := s.exec(ctx, "SAVEPOINT sqlpool"); err != nil {
			return err
		}
	}
	return s.exec(ctx, "ROLLBACK")
}

// exec runs a statement of this package's own.
func (s *session) exec(ctx context.Context, query string) error {
	if e, ok := s.conn.(driver.ExecerContext); ok {
		if _, err := e.ExecContext(ctx, query, nil); !errors.Is(err, driver.ErrSkip) {
			return err
		}
	}
	stmt, err := s.conn.PrepareContext(ctx, query)
	if err != nil {
		return err
	}
	_, err = execStmt(ctx, stmt, nil)
	return errors.Join(err, stmt.Close())
}

// ask returns the single value that query yields, as text.
func (s *session) ask(ctx context.Context, query string) (string, error) {
	var rows driver.Rows
	err := driver.ErrSkip
	if q, ok := s.conn.(driver.QueryerContext); ok {
		rows, err = q.QueryContext(ctx, query, nil)
	}
	if errors.Is(err, driver.ErrSkip) {
		var stmt driver.Stmt
		if stmt, err = s.conn.PrepareContext(ctx, query); err != nil {
			return "", err
		}
		defer stmt.Close()
		rows, err = queryStmt(ctx, stmt, nil)
	}
	if err != nil {
		return "", err
	}
	defer rows.Close()
	row := make([]driver.Value, max(1, len(rows.Columns())))
	if err := rows.Next(row); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s", row[0]), nil
}

// close reports no error: the usual one is that the server hung up first.
func (s *session) close() {
	if s.dialect.family == sqlite { // a server frees statements with the connection
		_ = s.dropStatements()
	}
	s.conn.Close()
}

func (s *session) dropStatements() error {
	return errors.Join(s.named.clear(), s.oneOffs.clear())
}
