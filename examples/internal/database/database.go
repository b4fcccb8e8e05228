// Package database opens the examples' database, be it SQLite, PostgreSQL or
// MySQL, on connections from a sluice pool.
package database

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	_ "modernc.org/sqlite" // registers the driver "sqlite"

	"github.com/sluice/sluice/adapters/sqlpool"
	"github.com/sluice/sluice/pool"
)

// A Dialect names a kind of database.
type Dialect string

// The dialects that [Open] knows. MariaDB counts as MySQL.
const (
	SQLite     Dialect = "SQLite"
	PostgreSQL Dialect = "PostgreSQL"
	MySQL      Dialect = "MySQL"
)

// DB is an open database.
type DB struct {
	*sqlpool.DB
	Dialect Dialect

	tempDir string // removed by Close
}

// Open connects to the server that dsn names: a postgres:// URL or a MySQL DSN.
// Without a dsn it opens the SQLite file, creating it if need be, and without
// either it makes a temporary one.
//
// Its errors are one line long and repeat no part of file or dsn, where a
// password may sit in any place if they were mistyped.
func Open(ctx context.Context, file, dsn string, cfg pool.Config) (*DB, error) {
	switch {
	case dsn != "":
		return openServer(ctx, dsn, cfg)
	case file != "":
		return openFile(ctx, file, cfg)
	}
	dir, err := os.MkdirTemp("", "sluice-example-")
	if err != nil {
		return nil, err
	}
	db, err := openFile(ctx, filepath.Join(dir, "example.db"), cfg)
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	db.tempDir = dir
	return db, nil
}

func openFile(ctx context.Context, file string, cfg pool.Config) (*DB, error) {
	// Made absolute, no name is special: ":memory:" would give each connection a
	// database of its own.
	file, err := filepath.Abs(file)
	if err != nil {
		return nil, err
	}
	// SQLite has one writer at a time. A transaction that asks for the lock as it
	// begins waits its turn, where one that asks later may be refused outright.
	dsn := "file:" + url.PathEscape(file) + "?_busy_timeout=5000&_txlock=immediate"

	// The journal mode is stored in the file, so only a new file has it changed.
	first := "PRAGMA schema_version"
	if _, err := os.Stat(file); errors.Is(err, fs.ErrNotExist) {
		first = "PRAGMA journal_mode = WAL"
	}
	// This connection bypasses the pool, which would log a failure a second time.
	direct, err := sql.Open("sqlite", dsn)
	if err == nil {
		defer direct.Close()
		_, err = direct.ExecContext(ctx, first)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the SQLite file: %w", err)
	}

	db, err := sqlpool.Open("sqlite", dsn, cfg)
	if err != nil {
		return nil, err
	}
	return &DB{DB: db, Dialect: SQLite}, nil
}

// Close closes the database, and deletes it if it is temporary.
func (db *DB) Close() error {
	return errors.Join(db.DB.Close(), os.RemoveAll(db.tempDir))
}

// Rebind rewrites every ? in query as the dialect's placeholder.
func (db *DB) Rebind(query string) string {
	if db.Dialect != PostgreSQL {
		return query
	}
	var b strings.Builder
	for i, part := range strings.Split(query, "?") {
		if i > 0 {
			fmt.Fprintf(&b, "$%d", i)
		}
		b.WriteString(part)
	}
	return b.String()
}
