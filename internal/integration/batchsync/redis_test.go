package batchsync_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/adapters/redislimit"
	"github.com/sluice/sluice/internal/integration/testserver"
)

// runCopies runs three copies on a Redis of their own, and waits for them.
func runCopies(t *testing.T, api *target, args func(n int) []string) {
	t.Helper()
	server := testserver.StartRedis(t)
	var copies []*running
	for n := 1; n <= 3; n++ {
		copies = append(copies, launch(t, append(args(n), "-redis", server.Addr, "-api", api.URL)...))
	}
	for _, c := range copies {
		c.finish(t, 0, "0 failed, 0 pending")
	}
}

func TestCopiesShareOneLimit(t *testing.T) {
	t.Parallel()
	d := testserver.PostgreSQL.Shared(t)
	db := withUsers(t, d, 240)
	api := newTarget(t, func(http.ResponseWriter, request) { time.Sleep(30 * time.Millisecond) })
	runCopies(t, api, func(n int) []string {
		return []string{"-dsn", d.DSN(), "-shard", fmt.Sprint(n, "/3"), "-limit", "4"}
	})

	api.wantEachRowOnce(t, 240)
	wantRows(t, db, "status = 'synced'", 240)
	if _, most := api.requests(); most > 4 {
		t.Errorf("the API had %d requests at once, over the limit of 4", most)
	}
}

func TestCopiesShareOneRate(t *testing.T) {
	t.Parallel()
	api := newTarget(t, func(http.ResponseWriter, request) {})
	began := time.Now()
	runCopies(t, api, func(int) []string { return []string{"-rows", "50", "-rate", "50"} })

	// A request can be late but never early, so each is timed from before the start.
	log, _ := api.requests()
	for i, req := range log {
		if at, earliest := req.arrived.Sub(began), time.Duration(i)*20*time.Millisecond; at < earliest {
			t.Fatalf("request %d came after %v, and was not due before %v", i+1, at, earliest)
		}
	}
	if len(log) != 150 {
		t.Errorf("%d requests, want 150", len(log))
	}
}

func TestRetryAfterHoldsBackAnotherCopy(t *testing.T) {
	t.Parallel()
	addr := testserver.StartRedis(t).Addr
	api := newTarget(t, func(w http.ResponseWriter, req request) {
		if req.number == 1 {
			w.Header().Set("Retry-After", "3600")
			w.WriteHeader(http.StatusTooManyRequests)
		}
	})
	rdb := redis.NewClient(&redis.Options{Addr: addr, DB: 1})
	defer rdb.Close()
	bucket, err := redislimit.NewBucket(redislimit.GoRedis(rdb), "batchsync", 1e6, 1e6)
	must(t, err)

	args := []string{"-rows", "1", "-redis", "redis://" + addr + "/1", "-api", api.URL}
	first := launch(t, args...)
	waitFor(t, "the pause to reach Redis", func() bool {
		d, _ := bucket.TryTake(t.Context(), 1)
		return d.RetryAfter > time.Minute
	})
	must(t, first.Process.Kill())
	first.finish(t, -1)

	second := launch(t, args...)
	waitFor(t, "the second copy's table", func() bool { return second.output() != "" })
	time.Sleep(300 * time.Millisecond) // time to misbehave
	api.wantEachRowOnce(t, 1)
	must(t, bucket.Resume(t.Context()))
	second.finish(t, 0, "1 synced")
}

func TestLosingRedisEndsTheJobAndLosesNoResult(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t)
	d := testserver.MariaDB.Shared(t)
	db := withUsers(t, d, 200)
	midway := newCheckpoint(t, 50)
	api := newTarget(t, midway.respond)
	job := launch(t, "-dsn", d.DSN(), "-redis", server.Addr, "-api", api.URL, "-limit", "1", "-timeout", "1h")
	midway.await(t)
	server.Stop()
	midway.pass()
	job.finish(t, 1, "unavailable", "50 synced, 0 failed, 150 pending")

	api.wantEachRowOnce(t, 50)
	wantRows(t, db, "status = 'synced'", 50)
}

func TestAWrongRedisPasswordIsNotShown(t *testing.T) {
	t.Parallel()
	out := launch(t, "-redis", "ann:hunter@"+testserver.SharedRedis(t)).finish(t, 1, "cannot use Redis", "WRONGPASS")
	if strings.Contains(out, "hunter") || strings.Count(out, "\n") != 1 {
		t.Errorf("got %q", out)
	}
}
