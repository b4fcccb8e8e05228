// Server is a small JSON service that keeps answering under overload.
//
//	go -C examples run ./server
//	curl -d '{"text":"hello"}' localhost:8080/notes
//	curl localhost:8080/notes/ID
//	curl 'localhost:8080/notes?id=ID&id=ID'
//	curl localhost:8080/metrics
//
// Read limits.go first: it holds every limit, in the order that a request meets
// them. notes.go is the service, and metrics.go can be copied whole.
//
// SIGTERM or Ctrl-C lets the requests under way finish. A second one ends the
// program at once.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

type config struct {
	addr, file, dsn    string
	clientRate         float64
	clientBurst        int
	concurrency, conns int
	writeRate          float64
}

func main() {
	cfg, err := parseFlags(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "server:", err)
		os.Exit(2)
	}
	if err := run(cfg); err != nil {
		fmt.Fprintln(os.Stderr, "server:", err)
		os.Exit(1)
	}
}

func parseFlags(args []string) (config, error) {
	var c config
	flags := flag.NewFlagSet("server", flag.ExitOnError)
	flags.StringVar(&c.addr, "addr", "127.0.0.1:8080", "`address` to listen on")
	flags.StringVar(&c.file, "db", "", "SQLite `file` (default: a temporary one)")
	flags.StringVar(&c.dsn, "dsn", "", "postgres:// URL or MySQL DSN, in place of SQLite")
	flags.Float64Var(&c.clientRate, "rate", 50, "requests a second for each client")
	flags.IntVar(&c.clientBurst, "burst", 100, "requests that a client may make at once")
	flags.IntVar(&c.concurrency, "concurrency", 32, "requests served at once")
	flags.Float64Var(&c.writeRate, "writes", 500, "notes written a second, by all clients together")
	flags.IntVar(&c.conns, "conns", 8, "database connections")
	switch err := flags.Parse(args); {
	case err != nil:
		return c, err
	case flags.NArg() > 0:
		return c, errors.New("takes only flags; see -h")
	case c.file != "" && c.dsn != "":
		return c, errors.New("give -db or -dsn, not both")
	case !(min(c.clientRate, c.writeRate) > 0): // catches NaN too
		return c, errors.New("-rate and -writes must be above 0")
	case min(c.clientBurst, c.concurrency, c.conns) < 1:
		return c, errors.New("-burst, -concurrency and -conns must be at least 1")
	}
	return c, nil
}

// run serves until a signal comes, and then drains.
func run(cfg config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	svc, err := newService(ctx, cfg)
	if err != nil {
		return err
	}
	defer svc.db.Close()

	listener, err := net.Listen("tcp", cfg.addr)
	if err != nil {
		return err
	}
	server := newServer(svc)
	defer server.Close() // cuts off whatever outlasts the drain
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	slog.Info("listening", "url", "http://"+listener.Addr().String(), "database", svc.db.Dialect)

	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	stop() // the next signal ends the program
	slog.Info("draining")
	drain, cancel := context.WithTimeout(context.Background(), server.WriteTimeout)
	defer cancel()
	if err := server.Shutdown(drain); err != nil {
		return fmt.Errorf("requests still under way after %v: %w", server.WriteTimeout, err)
	}
	return nil
}

// newServer sets the timeouts without which a silent client holds a connection
// for ever.
func newServer(h http.Handler) *http.Server {
	return &http.Server{
		Handler:           h,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       10 * time.Second,
		WriteTimeout:      20 * time.Second, // counts from the header, so it includes the reading
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    16 << 10,
	}
}
