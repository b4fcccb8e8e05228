package sqlpool_test

import (
	"database/sql"
	"fmt"
	"strconv"
	"testing"

	"github.com/sluice/sluice/adapters/sqlpool"
	"github.com/sluice/sluice/internal/integration/testserver"
)

func (t *target) prepare(db *sqlpool.DB, query string) *sql.Stmt {
	t.Helper()
	stmt, err := db.Prepare(query)
	t.must(err)
	t.Cleanup(func() { stmt.Close() })
	return stmt
}

// columns reads all of a statement's rows, and counts its columns.
func columns(stmt *sql.Stmt) (int, error) {
	rows, err := stmt.Query()
	if err != nil {
		return 0, err
	}
	defer rows.Close()
	names, _ := rows.Columns()
	for rows.Next() {
	}
	return len(names), rows.Err()
}

// mariaDBCounter reads a counter of the connection that q uses.
func (t *target) mariaDBCounter(q querier, name string) int {
	t.Helper()
	n, err := strconv.Atoi(t.value(q, "SELECT variable_value FROM information_schema.session_status WHERE variable_name = '"+name+"'"))
	t.must(err)
	return n
}

func TestLateCloseOfAStatementSparesTheNextBorrower(t *testing.T) {
	onAll(t, func(t *target) {
		for _, cache := range []int{0, 8} {
			db := t.open(config(1), sqlpool.WithStatementCache(cache))
			const query = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 100) SELECT a.n FROM c a, c b"
			conn := t.conn(db)
			late, err := conn.PrepareContext(t.Context(), query)
			t.must(err)
			t.must(conn.Close())

			rows, err := t.prepare(db, query).Query()
			t.must(err)
			n := 0
			for ; rows.Next(); n++ {
				if n == 1 {
					t.must(late.Close())
				}
			}
			if rows.Err() != nil || n != 100*100 {
				t.Errorf("read %d rows, then %v; want 10000", n, rows.Err())
			}
			t.wantCreated(db, 1)
		}
	})
}

func TestStatementIsNotReusedUnderItsOpenRows(t *testing.T) {
	on(t, []string{sqlite}, func(t *target) { // the one driver that allows two result sets at once
		const query = "SELECT 1 UNION ALL SELECT 2 UNION ALL SELECT 3"
		conn := t.conn(t.open(config(1)))
		first, err := conn.PrepareContext(t.Context(), query)
		t.must(err)
		rows, err := first.Query()
		t.must(err)
		defer rows.Close()
		t.must(first.Close())

		second, err := conn.PrepareContext(t.Context(), query)
		t.must(err)
		defer second.Close()
		sum := 0
		for i := 0; i < 10 && rows.Next(); i++ {
			var n int
			t.must(rows.Scan(&n))
			sum += n
			_, err := columns(second)
			t.must(err)
		}
		if rows.Err() != nil || sum != 6 {
			t.Errorf("the rows add up to %d, with error %v; want 6", sum, rows.Err())
		}
	})
}

func TestServerHoldsNoMoreStatementsThanTheCache(t *testing.T) {
	onServers(t, func(t *target) {
		for _, cache := range []int{0, 3} {
			db := t.open(config(1), sqlpool.WithStatementCache(cache))
			for i := range 20 {
				var n int
				t.must(t.prepare(db, fmt.Sprintf("SELECT %d AS cached", i)).QueryRow().Scan(&n))
				if n != i {
					t.Fatalf("statement %d gave %d", i, n)
				}
			}
			var held string
			if t.name == mariadb {
				held = fmt.Sprint(t.mariaDBCounter(db, "COM_STMT_PREPARE") - t.mariaDBCounter(db, "COM_STMT_CLOSE"))
			} else {
				held = t.value(db, "SELECT COUNT(*) FROM pg_prepared_statements WHERE statement ~ 'AS cached$'")
			}
			if held != fmt.Sprint(cache) {
				t.Errorf("the server holds %s statements, want %d", held, cache)
			}
		}
	})
}

func TestQueriesWithArgumentsDoNotPushOutPreparedStatements(t *testing.T) {
	on(t, []string{mariadb}, func(t *target) {
		db := t.open(config(1))
		stmt := t.prepare(db, "SELECT 1")
		for i := range 300 {
			t.want(db, fmt.Sprint(i), fmt.Sprintf("SELECT %d + ?", i), 0)
		}
		_, err := columns(stmt)
		t.must(err)
		prepared, closed := t.mariaDBCounter(db, "COM_STMT_PREPARE"), t.mariaDBCounter(db, "COM_STMT_CLOSE")
		if prepared != 301 || prepared-closed != 1+16 {
			t.Errorf("%d were prepared and %d are held, want 301 and 17", prepared, prepared-closed)
		}
	})
}

func TestCacheGivesWayWhenTheServerIsFull(t *testing.T) {
	t.Parallel()
	target := targetAt(t, testserver.MariaDB.Start(t))
	target.exec(target.outside, "SET GLOBAL max_prepared_stmt_count = 3")
	db := target.open(config(1))
	for i := range 10 {
		target.want(db, fmt.Sprint(i), fmt.Sprintf("SELECT %d + ?", i), 0)
		target.must(target.prepare(db, fmt.Sprint("SELECT ", i)).Close())
	}
}

func TestStatementsFollowAMigration(t *testing.T) {
	onAll(t, func(t *target) {
		db := t.open(config(1))
		stmt := t.prepare(db, "SELECT * FROM t")
		want := func(want int) {
			t.Helper()
			if n, err := columns(stmt); n != want {
				t.Fatalf("got %d columns and error %v, want %d", n, err, want)
			}
		}
		want(1)
		t.exec(db, "ALTER TABLE t ADD b INT")
		want(2)

		// One made elsewhere may cost PostgreSQL one error for each connection.
		t.exec(t.outside, "ALTER TABLE t ADD c INT")
		_, _ = columns(stmt)
		want(3)
		t.exec(t.outside, "ALTER TABLE t ADD d INT")
		if rows, err := db.Query("SELECT * FROM t"); err == nil { //nolint:rowserrcheck // only to meet the error
			rows.Close()
		}
		want(4)
		t.wantCreated(db, 1)
	})
}

func TestStatementPreparedAfterUseIsForThatDatabase(t *testing.T) {
	on(t, []string{mariadb}, func(t *target) {
		other := newTarget(t.T, mariadb)
		t.exec(other.outside, "INSERT INTO t VALUES (1)")
		const query = "SELECT COUNT(*) FROM t WHERE n = ?"
		db := t.open(config(1))
		t.want(db, "0", query, 1)
		conn := t.conn(db)
		t.exec(conn, "USE "+other.server.Name)
		t.want(conn, "1", query, 1)
	})
}

func TestDriversOwnArgumentTypesPass(t *testing.T) {
	onServers(t, func(t *target) {
		query, arg, want := "SELECT ?", any(uint64(1<<63)), "9223372036854775808"
		if t.name == postgres {
			query, arg, want = "SELECT cardinality($1::int[])", []int{1, 2, 3}, "3"
		}
		db := t.open(config(1))
		t.want(db, want, query, arg)
		var got string
		if err := t.prepare(db, query).QueryRow(arg).Scan(&got); got != want {
			t.Errorf("prepared: got %q, %v; want %q", got, err, want)
		}
	})
}
