package testserver

import (
	"database/sql"
	"fmt"
	"path/filepath"
	"sync"
	"testing"

	_ "github.com/go-sql-driver/mysql" // registers "mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // registers "pgx"
)

// An Engine is a kind of SQL server.
type Engine struct {
	Name   string // for naming subtests
	Driver string // the database/sql driver, which this package registers

	spec    func(testing.TB) Spec
	dsn     string // a format of user, address and database
	admin   string // the user who may do anything
	adminDB string // a database that always exists

	mu        sync.Mutex
	shared    *Server
	databases int
}

// The engines. Their commits survive Server.Stop, but are not flushed to disk.
var (
	MariaDB = &Engine{
		Name: "mariadb", Driver: "mysql", spec: mariaDBSpec,
		dsn: "%s@tcp(%s)/%s?parseTime=true", admin: "root", adminDB: "mysql",
	}
	PostgreSQL = &Engine{
		Name: "postgres", Driver: "pgx", spec: postgresSpec,
		dsn: "postgres://%s@%s/%s?sslmode=disable", admin: "postgres", adminDB: "postgres",
	}
	Engines = []*Engine{MariaDB, PostgreSQL}
)

// A Database is an empty database on a running server.
type Database struct {
	*Server
	Engine *Engine
	Name   string
	User   string // at first the administrator; nobody needs a password
}

// DSN returns the data source name for Engine.Driver. It ends in a parameter, so
// more can follow as "&key=value".
func (d Database) DSN() string { return d.DSNAt(d.Addr) }

// DSNAt is DSN with another address, such as a Proxy's.
func (d Database) DSNAt(addr string) string {
	return fmt.Sprintf(d.Engine.dsn, d.User, addr, d.Name)
}

// Start returns a database on a server of the test's own, which it may stop.
func (e *Engine) Start(t testing.TB) Database {
	t.Helper()
	return e.create(t, Start(t, e.spec(t)), "test")
}

// Shared returns a new database on a server that the tests of a binary share.
// The server starts on first use and ends with the binary. Do not stop it.
func (e *Engine) Shared(t testing.TB) Database {
	t.Helper()
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.shared == nil {
		e.shared = prepare(t, e.spec(t))
	}
	e.shared.Start(t)
	e.databases++
	return e.create(t, e.shared, fmt.Sprint("test", e.databases))
}

func (e *Engine) create(t testing.TB, s *Server, name string) Database {
	t.Helper()
	d := Database{Server: s, Engine: e, Name: e.adminDB, User: e.admin}
	db, err := sql.Open(e.Driver, d.DSN())
	must(t, err)
	defer db.Close()
	_, err = db.Exec("CREATE DATABASE " + name)
	must(t, err)
	d.Name = name
	return d
}

func mariaDBSpec(t testing.TB) Spec {
	t.Helper()
	server := Find(t, "mariadbd", "mariadb-server", "/usr/sbin")
	install := Find(t, "mariadb-install-db", "mariadb-server")
	command := func(program, dir string, args ...string) []string {
		return append([]string{
			program, "--no-defaults", "--datadir=" + filepath.Join(dir, "data"), "--tmpdir=" + dir,
			"--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=2", "--debug-no-sync",
			"--innodb-flush-method=nosync", "--innodb-use-native-aio=0", "--skip-name-resolve",
		}, args...)
	}
	return Spec{
		Setup: func(dir string) []string {
			return command(install, dir, "--auth-root-authentication-method=normal", "--skip-test-db")
		},
		Command: func(dir, port string) []string {
			return command(server, dir, "--bind-address=127.0.0.1", "--port="+port,
				"--socket="+filepath.Join(dir, "socket"), "--character-set-server=utf8mb4", "--max-connections=300")
		},
		Ready:     "ready for connections",
		NotAsRoot: true,
	}
}

func postgresSpec(t testing.TB) Spec {
	t.Helper()
	const debian = "/usr/lib/postgresql/*/bin"
	server := Find(t, "postgres", "postgresql", debian)
	initdb := Find(t, "initdb", "postgresql", debian)
	return Spec{
		Setup: func(dir string) []string {
			return []string{initdb, "-D", filepath.Join(dir, "data"), "--username=postgres",
				"--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"}
		},
		Command: func(dir, port string) []string {
			return []string{server, "-D", filepath.Join(dir, "data"), "-h", "127.0.0.1", "-p", port,
				"-k", "", "-c", "fsync=off", "-c", "full_page_writes=off", "-c", "max_connections=300"}
		},
		Ready:     "ready to accept connections",
		Signal:    "QUIT", // takes the backends and the shared memory with it
		NotAsRoot: true,
	}
}
