package database

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/sluice/sluice/internal/rapidtest"
	"github.com/sluice/sluice/pool"
)

func TestMain(m *testing.M) { rapidtest.Main(m) }

var small = pool.Config{MaxSize: 2}

func TestAFileHasExactlyTheNameGiven(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"plain.db", "a b?mode=ro#c%41.db", ":memory:", "file:x"} {
		db, err := Open(t.Context(), name, "", small)
		if err != nil {
			t.Fatal(err)
		}
		var mode string
		if err := db.QueryRow("PRAGMA journal_mode").Scan(&mode); err != nil || mode != "wal" {
			t.Errorf("%s: journal mode %q, %v", name, mode, err)
		}
		if err := db.Close(); err != nil {
			t.Error(err)
		}
		if _, err := os.Stat(name); err != nil {
			t.Error(err)
		}
	}
}

func TestCloseRemovesATemporaryDatabase(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	db, err := Open(t.Context(), "", "", small)
	if err != nil {
		t.Fatal(err)
	}
	during, _ := filepath.Glob(filepath.Join(dir, "*"))
	err = db.Close()
	after, _ := filepath.Glob(filepath.Join(dir, "*"))
	if err != nil || len(during) != 1 || len(after) != 0 {
		t.Errorf("Close: %v; files before it %v, after it %v", err, during, after)
	}
}

func TestRebindNumbersPlaceholdersForPostgreSQLOnly(t *testing.T) {
	for dialect, want := range map[Dialect]string{PostgreSQL: "$1 IN ($2, $3)", MySQL: "? IN (?, ?)", SQLite: "? IN (?, ?)"} {
		if got := (&DB{Dialect: dialect}).Rebind("? IN (?, ?)"); got != want {
			t.Errorf("%s: got %q, want %q", dialect, got, want)
		}
	}
}

func TestABadDSNIsNotRepeated(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l.Close()
	for dsn, want := range map[string]string{
		"postgres://u:hunter@ADDR/db":            "refused",
		"postgresql://u@ADDR/db?password=hunter": "refused",
		"postgres://ADDR/hunter@h/db":            "refused",
		"postgres://u:hunter%zz@ADDR/db":         "bad PostgreSQL URL",
		"postgres://u:hunter/db":                 "bad PostgreSQL URL",
		"postgres://u@ADDR/db?sslmode=hunter":    "bad PostgreSQL URL",
		"postgres:/u:hunter@ADDR/db":             "bad DSN",
		"mysql://u:hunter@tcp(ADDR)/db":          "bad DSN",
		"host=127.0.0.1 password=hunter":         "bad DSN",
		"u:hunter@tcp(ADDR)/db":                  "refused",
		"u:hunter@tcp(ADDR)":                     "bad DSN",
		"u:hunter/2@tcp(ADDR)":                   "bad DSN",
		"u:hunter@tcp(ADDR/db":                   "bad DSN",
		"u:hunter@ADDR/db":                       "bad DSN",
		"u:huntertcp(ADDR)/db":                   "check the DSN",
		"u@tcp(ADDR)/db?tls=hunter":              "bad DSN",
		"u@tcp(ADDR)/db?Password=%27hunter%27":   "bad DSN",
	} {
		_, err := Open(t.Context(), "", strings.Replace(dsn, "ADDR", l.Addr().String(), 1), small)
		if got := fmt.Sprint(err); !strings.Contains(got, want) || strings.Contains(got, "hunter") || strings.Contains(got, "\n") {
			t.Errorf("%s: got %q, want %q", dsn, got, want)
		}
	}
}

func TestExplainKeepsTheCauseAndDropsTheValues(t *testing.T) {
	for want, err := range map[string]error{
		"database … does not exist (SQLSTATE 3D000)": &pgconn.PgError{Code: "3D000", Message: `database "a"hunter"@h/db" does not exist`},
		"Rolle … existiert nicht (SQLSTATE 28000)":   &pgconn.PgError{Code: "28000", Message: "Rolle »hunter« existiert nicht"},
		"Access denied for user … (error 1045)":      &mysql.MySQLError{Number: 1045, Message: "Access denied for user 'hunter'@'h'"},
		"Unknown database … (error 1049)":            &mysql.MySQLError{Number: 1049, Message: "Unknown database 'hunter"},
		"cannot resolve its address":                 &net.DNSError{Name: "hunter@h", Err: "no such host"},
	} {
		if got := explain(fmt.Errorf("user=hunter: %w", err)); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
