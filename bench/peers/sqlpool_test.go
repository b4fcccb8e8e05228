package peers

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/adapters/sqlpool"
	"github.com/sluice/sluice/bench/internal/workload"
	"github.com/sluice/sluice/internal/integration/testserver"
	"github.com/sluice/sluice/pool"
)

const sqlConns = 8

// A sqlWork is one way of reading a row. lookup is a query with one parameter.
type sqlWork func(ctx context.Context, db *sql.DB, lookup string, prepared *sql.Stmt) error

var sqlWorks = []struct {
	name string
	do   sqlWork
}{
	{"query", func(ctx context.Context, db *sql.DB, _ string, _ *sql.Stmt) error {
		return db.QueryRowContext(ctx, "SELECT n FROM t WHERE id = 1").Scan(new(int))
	}},
	{"args", func(ctx context.Context, db *sql.DB, lookup string, _ *sql.Stmt) error {
		return db.QueryRowContext(ctx, lookup, 1).Scan(new(int))
	}},
	{"prepared", func(ctx context.Context, _ *sql.DB, _ string, prepared *sql.Stmt) error {
		return prepared.QueryRowContext(ctx, 1).Scan(new(int))
	}},
	{"tx", func(ctx context.Context, db *sql.DB, lookup string, _ *sql.Stmt) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer tx.Rollback() //nolint:errcheck // matters only after another error
		if err := tx.QueryRowContext(ctx, lookup, 1).Scan(new(int)); err != nil {
			return err
		}
		return tx.Commit()
	}},
}

// BenchmarkSQL times real queries on 8 connections, and reports the 99th
// percentile of a caller's time, its wait included.
func BenchmarkSQL(b *testing.B) {
	for _, engine := range testserver.Engines {
		b.Run("server="+engine.Name, func(b *testing.B) {
			dsn := engine.Shared(b).DSN()
			ours, err := sqlpool.Open(engine.Driver, dsn, pool.Config{MaxSize: sqlConns})
			workload.Must(b, err)
			defer ours.Close()
			theirs, err := sql.Open(engine.Driver, dsn)
			workload.Must(b, err)
			defer theirs.Close()
			theirs.SetMaxOpenConns(sqlConns)
			theirs.SetMaxIdleConns(sqlConns)

			for _, s := range []string{"CREATE TABLE t (id INT PRIMARY KEY, n INT)", "INSERT INTO t VALUES (1, 7)"} {
				_, err := theirs.Exec(s)
				workload.Must(b, err)
			}
			lookup := "SELECT n FROM t WHERE id = $1"
			if engine == testserver.MariaDB {
				lookup = "SELECT n FROM t WHERE id = ?"
			}
			for _, work := range sqlWorks {
				for _, goroutines := range []int{1, 128} {
					name := fmt.Sprintf("work=%s/goroutines=%d/impl=", work.name, goroutines)
					b.Run(name+"sluice", func(b *testing.B) { timeSQL(b, ours.DB, lookup, goroutines, work.do) })
					b.Run(name+"databasesql", func(b *testing.B) { timeSQL(b, theirs, lookup, goroutines, work.do) })
					// Where database/sql prepares a statement for each query, it is no floor.
					prepares := engine == testserver.MariaDB && (work.name == "args" || work.name == "tx")
					if goroutines > sqlConns && !prepares {
						b.Run(name+"floor", func(b *testing.B) { timeSQL(b, theirs, lookup, goroutines, inTurn(work.do)) })
					}
				}
			}
		})
	}
}

// inTurn makes callers queue first come, first served, and adds nothing else. It
// is the floor of the percentile: the tail that it leaves is not the queue's.
func inTurn(work sqlWork) sqlWork {
	slots := make(chan struct{}, sqlConns)
	return func(ctx context.Context, db *sql.DB, lookup string, prepared *sql.Stmt) error {
		select {
		case slots <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		defer func() { <-slots }()
		return work(ctx, db, lookup, prepared)
	}
}

func timeSQL(b *testing.B, db *sql.DB, lookup string, goroutines int, work sqlWork) {
	prepared, err := db.Prepare(lookup)
	workload.Must(b, err)
	defer prepared.Close()
	took := make([][]time.Duration, goroutines)
	for g := range took {
		took[g] = make([]time.Duration, 0, b.N/goroutines+1)
	}
	workload.Parallel(b, goroutines, func(g, n int) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		for range n {
			start := time.Now()
			if err := work(ctx, db, lookup, prepared); err != nil {
				b.Error(err)
				return
			}
			took[g] = append(took[g], time.Since(start))
		}
	})
	workload.Percentiles(b, slices.Concat(took...), 99)
}
