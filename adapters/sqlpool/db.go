package sqlpool

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/sluice/sluice/pool"
)

// A DB is a *sql.DB on a pool. Hand its DB field to libraries that want one.
//
// Only the [pool.Config] sizes and ages the connections. SetMaxOpenConns,
// SetMaxIdleConns, SetConnMaxLifetime and SetConnMaxIdleTime have no effect, on
// either handle. At worst, a SetMaxOpenConns made while that many connections are
// borrowed holds callers back for 100ms, once.
//
// Close, on either handle, fails waiting callers with [sluice.ErrClosed] and
// closes the idle connections. It does not wait for the borrowed ones, which are
// closed as they return.
type DB struct {
	*sql.DB
	lender *lender
}

// Open returns a DB for a registered driver. Like [sql.Open] it does not wait for
// a connection; Ping does.
//
// cfg is as for [pool.New], and needs a MaxSize. Here its CheckAfter applies to the
// ping alone, and 0 means 1s. Its HookTimeout bounds the ping, and the rollback
// on return. Its LeakAfter reports Rows, a Tx or a Conn that is never closed:
// database/sql keeps those reachable, so the garbage collector cannot.
func Open(driverName, dsn string, cfg pool.Config, opts ...Option) (*DB, error) {
	// Only a *sql.DB can look a driver up by name.
	lookup, err := sql.Open(driverName, dsn)
	if err != nil {
		return nil, fmt.Errorf("sqlpool: %w", err)
	}
	d := lookup.Driver()
	lookup.Close()

	var c driver.Connector = dsnConnector{d, dsn}
	if d, ok := d.(driver.DriverContext); ok {
		if c, err = d.OpenConnector(dsn); err != nil {
			return nil, fmt.Errorf("sqlpool: %w", err)
		}
	}
	db, err := OpenConnector(c, cfg, opts...)
	if err != nil {
		return nil, errors.Join(err, closeConnector(c))
	}
	return db, nil
}

// OpenConnector is [Open] for a driver's own connector. If that is an
// [io.Closer], the DB's Close closes it.
func OpenConnector(c driver.Connector, cfg pool.Config, opts ...Option) (*DB, error) {
	o := options{statements: defaultStatements}
	for _, opt := range opts {
		opt(&o)
	}
	switch {
	case c == nil:
		return nil, errors.New("sqlpool: the connector is nil")
	case o.statements < 0:
		return nil, fmt.Errorf("sqlpool: WithStatementCache is %d, want 0 or more", o.statements)
	case cfg.CheckAfter < 0:
		return nil, fmt.Errorf("sqlpool: CheckAfter is %v, want 0 or more", cfg.CheckAfter)
	}
	l, err := newLender(c, cfg, o)
	if err != nil {
		return nil, fmt.Errorf("sqlpool: %w", err)
	}
	return &DB{DB: l.front.db, lender: l}, nil
}

// PoolStats returns the pool's figures.
func (db *DB) PoolStats() pool.Stats { return db.lender.pool.Stats() }

// Stats returns the pool's figures in the form that dashboards for database/sql
// read. The embedded handle's own Stats knows nothing of the pool.
func (db *DB) Stats() sql.DBStats {
	s := db.PoolStats()
	return sql.DBStats{
		MaxOpenConnections: int(s.Limit),
		OpenConnections:    int(s.InUse + s.Idle + s.Checking),
		InUse:              int(s.InUse + s.Checking),
		Idle:               int(s.Idle),
		WaitCount:          s.Waits,
		WaitDuration:       s.WaitTime,
		MaxIdleTimeClosed:  s.IdledOut,
		MaxLifetimeClosed:  s.Expired,
	}
}

// RetireAll sees to it that no present connection is lent again, as is wanted
// after a failover. Borrowed ones keep working until they are returned.
func (db *DB) RetireAll() { db.lender.pool.RetireAll() }

// Unwrap returns the driver's own connection, given the value that
// [sql.Conn.Raw] passes to its function. Any other value is returned as it is.
//
// What is done with that connection is out of sight, so it is rolled back and
// replaced when the Conn is closed.
func Unwrap(driverConn any) any {
	l, ok := driverConn.(*loan)
	if !ok || l.session == nil {
		return driverConn
	}
	l.effects |= unknown
	return l.session.conn
}

// An Option adjusts [Open] or [OpenConnector].
type Option func(*options)

type options struct {
	init       []string
	statements int
	trusted    func(query string) bool
}

// WithInit runs statements, in order, on each new connection. What they set is
// what every borrower finds. If one fails, so does the connection, and callers
// get the error. If they turn autocommit off, every return pays for a rollback.
// Several uses of WithInit add up.
func WithInit(statements ...string) Option {
	return func(o *options) { o.init = append(o.init, statements...) }
}

const defaultStatements = 256

// WithStatementCache sets how many prepared statements each connection keeps
// between loans; the least recently used go first. The default is 256, and with
// 0 a Stmt is prepared again for every loan.
//
// The mysql driver also prepares each query that has arguments. Up to 16 more
// are kept for those, which saves a round trip when one is repeated.
func WithStatementCache(n int) Option {
	return func(o *options) { o.statements = n }
}

// WithTrusted lets you vouch for statements that would otherwise cost their
// connection, such as the CALL of a procedure that leaves the session as it was.
// If f returns true the connection is kept. It is still rolled back on return.
// f is called from several goroutines at once.
func WithTrusted(f func(query string) bool) Option {
	return func(o *options) { o.trusted = f }
}

// dsnConnector is the connector of a driver that has none.
type dsnConnector struct {
	driver driver.Driver
	dsn    string
}

func (c dsnConnector) Connect(context.Context) (driver.Conn, error) { return c.driver.Open(c.dsn) }
func (c dsnConnector) Driver() driver.Driver                        { return c.driver }
