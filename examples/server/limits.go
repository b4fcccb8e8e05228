package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice/adapters/httplimit"
	"github.com/sluice/sluice/examples/internal/database"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

const (
	maxBody     = 4 << 10
	workTimeout = 5 * time.Second
)

// A service is the notes, behind their limits.
type service struct {
	http.Handler
	db *database.DB
}

// newService sets up four limits. Every queue among them is short, so a request
// is soon either served or told to come back.
func newService(ctx context.Context, cfg config) (*service, error) {
	m := newMetrics()

	// A rate for each client keeps one from crowding out the rest. Over it: 429.
	clients := tokenbucket.NewKeyed[string](rate.Limit(cfg.clientRate), cfg.clientBurst)
	m.watchKeyed("clients", clients.Stats)

	// The gate protects the process from all clients together. A burst may queue
	// for half a second; if the queue lasts, nobody waits over 20 ms. Then: 503.
	gate := semaphore.NewWeighted(int64(cfg.concurrency),
		semaphore.WithShedding(20*time.Millisecond, 500*time.Millisecond),
		semaphore.WithMaxWaiters(1000),
		semaphore.WithOnWait(m.onWait("semaphore", "requests")))
	m.watchSemaphore("requests", gate.Stats)

	// Writes are paced. Those that wait hold slots in the gate, so they may have
	// only half of them, and reads get through a flood of writes. Beyond that: 503.
	writes := tokenbucket.New(rate.Limit(cfg.writeRate), cfg.clientBurst,
		tokenbucket.WithMaxWaiters(max(cfg.concurrency/2, 1)),
		tokenbucket.WithOnWait(m.onWait("tokenbucket", "writes")))
	m.watchBucket("writes", writes.Stats)

	// The pool protects the database. No connection within MaxWait: 503.
	db, err := database.Open(ctx, cfg.file, cfg.dsn, pool.Config{
		MaxSize: cfg.conns,
		MaxWait: time.Second,
		OnWait:  m.onWait("pool", "db"),
	})
	if err != nil {
		return nil, err
	}
	m.watchPool("db", db.PoolStats)

	n := &notes{db: db, writes: writes}
	m.watchDispatcher("lookups", n.lookups.Stats)
	if err := n.createTable(ctx); err != nil {
		return nil, errors.Join(err, db.Close())
	}

	asJSON := httplimit.WithRefusal(func(w http.ResponseWriter, _ *http.Request, status int, _ error) {
		replyError(w, status, http.StatusText(status))
	})
	limit := httplimit.Limit(gate, asJSON)
	throttle := httplimit.Throttle(func(r *http.Request) (tokenbucket.Decision, error) {
		return clients.TryTake(httplimit.ClientKey(r), 1), nil
	}, asJSON)

	// Health and metrics are outside the limits: they matter most under overload.
	mux := http.NewServeMux()
	mux.Handle("/", m.countResponses(throttle(readBody(limit(withTimeout(n.routes()))))))
	mux.Handle("GET /metrics", m.handler())
	mux.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	return &service{mux, db}, nil
}

// readBody comes before the gate so that a slow upload holds no slot. It also
// lets net/http notice when a client in the queue hangs up.
func readBody(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
		if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			replyError(w, http.StatusRequestEntityTooLarge, "the body is over 4 KiB")
			return
		} else if err != nil {
			replyError(w, http.StatusBadRequest, "the body did not arrive whole")
			return
		}
		whole := *r
		whole.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(w, &whole)
	})
}

// withTimeout keeps a database that hangs from holding a slot for ever. The
// server's own timeouts do not end a handler.
func withTimeout(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), workTimeout)
		defer cancel()
		next.ServeHTTP(w, r.WithContext(ctx))
	})
}
