package peers

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"testing"

	"github.com/jackc/puddle/v2"

	"github.com/sluice/sluice/bench/internal/workload"
)

// Neither peer has a health check, so the cases that ask for one run without.

func newPuddle(b *testing.B, size int) *puddle.Pool[*int] {
	p, err := puddle.NewPool(&puddle.Config[*int]{
		Constructor: func(context.Context) (*int, error) { return new(int), nil },
		Destructor:  func(*int) {},
		MaxSize:     int32(size),
	})
	if err != nil {
		b.Fatal(err)
	}
	return p
}

func openPuddle(b *testing.B, c workload.PoolCase) *puddle.Pool[*int] {
	p := newPuddle(b, c.Size)
	b.Cleanup(p.Close)
	return p
}

func puddleAcquire(b *testing.B, c workload.PoolCase) workload.Loan {
	return puddleLoan(openPuddle(b, c))
}

func puddleLoan(p *puddle.Pool[*int]) workload.Loan {
	return func(ctx context.Context, hold func()) error {
		r, err := p.Acquire(ctx)
		if err != nil {
			return err
		}
		if hold != nil {
			hold()
		}
		r.Release()
		return nil
	}
}

// idleDriver is a connector whose connections do nothing.
type idleDriver struct{}

func (d idleDriver) Connect(context.Context) (driver.Conn, error) { return d, nil }
func (d idleDriver) Open(string) (driver.Conn, error)             { return d, nil }
func (d idleDriver) Driver() driver.Driver                        { return d }
func (idleDriver) Prepare(string) (driver.Stmt, error)            { return nil, errors.ErrUnsupported }
func (idleDriver) Begin() (driver.Tx, error)                      { return nil, errors.ErrUnsupported }
func (idleDriver) Close() error                                   { return nil }

func databaseSQLConn(b *testing.B, c workload.PoolCase) workload.Loan {
	db := sql.OpenDB(idleDriver{})
	db.SetMaxOpenConns(c.Size)
	db.SetMaxIdleConns(c.Size)
	b.Cleanup(func() { db.Close() })
	return func(ctx context.Context, hold func()) error {
		conn, err := db.Conn(ctx)
		if err != nil {
			return err
		}
		if hold != nil {
			hold()
		}
		return conn.Close()
	}
}

func BenchmarkPoolLoan(b *testing.B) {
	workload.Pool(b, "puddle", workload.PoolLoans, puddleAcquire)
	workload.Pool(b, "database-sql", workload.PoolLoans, databaseSQLConn)
}

func BenchmarkPoolQueue(b *testing.B) {
	workload.Pool(b, "puddle", workload.PoolQueues, puddleAcquire)
	workload.Pool(b, "database-sql", workload.PoolQueues, databaseSQLConn)
}

// BenchmarkPoolDo times Acquire and Release, since puddle has nothing nearer.
func BenchmarkPoolDo(b *testing.B) { workload.Pool(b, "puddle", workload.PoolLoans[:1], puddleAcquire) }

func BenchmarkPoolTry(b *testing.B) {
	workload.Pool(b, "puddle", workload.PoolLoans[:1], func(b *testing.B, c workload.PoolCase) workload.Loan {
		p := openPuddle(b, c)
		return func(ctx context.Context, hold func()) error {
			acquire := p.TryAcquire
			if hold != nil { // the pool is being filled
				acquire = p.Acquire
			}
			r, err := acquire(ctx)
			if err != nil {
				return err
			}
			if hold != nil {
				hold()
			}
			r.Release()
			return nil
		}
	})
}

func BenchmarkPoolStats(b *testing.B) {
	workload.PoolStats(b, "puddle", func(b *testing.B, c workload.PoolCase) (workload.Loan, func()) {
		p := openPuddle(b, c)
		return puddleLoan(p), func() { p.Stat() }
	})
}

func BenchmarkPoolWait(b *testing.B) {
	workload.PoolWait(b, "puddle", puddleAcquire)
	workload.PoolWait(b, "database-sql", databaseSQLConn)
}

func BenchmarkPoolNew(b *testing.B) {
	b.Run("impl=puddle", func(b *testing.B) {
		for b.Loop() {
			newPuddle(b, 8).Close()
		}
	})
}
