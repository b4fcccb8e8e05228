package database

// A driver's errors quote the DSN, or the user, host and database that it found
// there. When a password holds a stray / or @, those are pieces of the password.
// So until one connection has proved the DSN right, no driver's text is passed
// on, except for the parts that explain knows to be safe.

import (
	"context"
	"crypto/tls"
	"database/sql/driver"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/sluice/sluice/adapters/sqlpool"
	"github.com/sluice/sluice/pool"
)

const connectTimeout = 10 * time.Second

var (
	errBadURL = errors.New("bad PostgreSQL URL: want postgres://user:password@host:5432/database?option=value, with special characters percent-encoded")
	errBadDSN = errors.New("bad DSN: want postgres://user:password@host:5432/database or, for MySQL, user:password@tcp(host:3306)/database")
)

func openServer(ctx context.Context, dsn string, cfg pool.Config) (*DB, error) {
	dialect, parse := MySQL, parseMySQL
	if strings.HasPrefix(dsn, "postgres://") || strings.HasPrefix(dsn, "postgresql://") {
		dialect, parse = PostgreSQL, parsePostgres
	}
	connector, err := parse(dsn)
	if err != nil {
		return nil, err
	}

	// This connection bypasses the pool, which would log the driver's error.
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := connector.Connect(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot connect to %s: %s", dialect, explain(err))
	}
	conn.Close()

	db, err := sqlpool.OpenConnector(connector, cfg)
	if err != nil {
		return nil, err
	}
	return &DB{DB: db, Dialect: dialect}, nil
}

func parsePostgres(dsn string) (driver.Connector, error) {
	cfg, err := pgx.ParseConfig(dsn)
	if err != nil {
		return nil, errBadURL
	}
	return stdlib.GetConnector(*cfg), nil
}

var urlScheme = regexp.MustCompile(`^\w+://`)

func parseMySQL(dsn string) (driver.Connector, error) {
	cfg, err := mysql.ParseDSN(dsn)
	if err != nil || urlScheme.MatchString(dsn) {
		return nil, errBadDSN
	}
	for name := range cfg.Params {
		// The driver would run this as SET password = ..., and so change it.
		if strings.EqualFold(name, "password") {
			return nil, errBadDSN
		}
	}
	cfg.Logger = &mysql.NopLogger{} // what it logs also comes back as an error
	connector, err := mysql.NewConnector(cfg)
	if err != nil {
		return nil, errBadDSN
	}
	return connector, nil
}

// quoted runs from a message's first quotation mark to its last, or to its end
// if it was cut short. A value may itself contain such marks.
var quoted = regexp.MustCompile(`(?s)["'«»„“”](.*["'«»„“”]|.*)`)

// explain says why a connection failed, without any value from the DSN.
func explain(err error) string {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return fmt.Sprintf("%s (SQLSTATE %s)", quoted.ReplaceAllString(e.Message, "…"), e.Code)
	}
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return fmt.Sprintf("%s (error %d)", quoted.ReplaceAllString(e.Message, "…"), e.Number)
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "cannot resolve its address"
	}
	if e, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return e.Error()
	}
	if e, ok := errors.AsType[syscall.Errno](err); ok {
		return e.Error()
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return "no answer in time"
	case errors.Is(err, context.Canceled):
		return "interrupted"
	}
	return "check the DSN's address and TLS settings"
}
