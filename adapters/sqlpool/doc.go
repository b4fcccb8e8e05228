// Package sqlpool gives every user of a database/sql handle a live, clean
// connection, in the order they asked for one. Its connections come from a
// [pool.Pool].
//
// A [DB] holds an ordinary *sql.DB, and sqlx, GORM and sqlc work on it as they
// are. A loan lasts as long as database/sql holds the connection: for one
// statement, until its Rows are closed, or for the life of a Tx or a Conn.
// Callers queue first come, first served, and get [sluice.ErrOverloaded] after
// the pool's MaxWait. For a client that does not go through database/sql, use
// package pool itself.
//
// # Before a loan
//
// The checks that need no round trip run every time. With go-sql-driver/mysql
// and pgx on Unix, they find a connection that the server has closed. A
// connection that was last lent over CheckAfter ago is pinged as well. The
// caller sees no failed check, only another connection.
//
// A statement that may have reached the server is never sent again. If the
// connection fails under it, or its context ends, the caller gets an error and
// the statement may or may not have taken effect.
//
// # After a loan
//
// A transaction that is still open is rolled back, whether it came from BeginTx,
// a BEGIN statement, a procedure or autocommit being off. If the rollback
// fails, the connection is closed.
//
// A connection whose session may have changed is replaced. That is judged from
// the text of each statement, by a list of what is known to be harmless: queries,
// writes, schema changes, transactions and PostgreSQL's SET LOCAL keep their
// connection and cost no extra round trip. SET, USE, LOCK TABLES, CALL, temporary
// tables, user variables, named locks and anything unknown do not. State that is
// set inside a function or a trigger is out of sight.
//
// So a setting made with DB.Exec is gone by the next statement. Put settings for
// everyone in [WithInit] or the DSN, and use a Conn or a Tx for one borrower's.
//
// MariaDB, MySQL, PostgreSQL and SQLite are recognized by asking the server, so a
// driver may be wrapped for tracing. Any other server is held to standard SQL.
package sqlpool
