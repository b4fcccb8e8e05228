// Package batchsync_test builds examples/batchsync and runs it on real servers.
package batchsync_test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/integration/testserver"
)

var binary string

func TestMain(m *testing.M) {
	var remove func()
	binary, remove = testserver.BuildExample("batchsync")
	defer remove()
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A running copy of the program.
type running struct {
	*exec.Cmd
	logFile string
}

func (r *running) output() string {
	text, _ := os.ReadFile(r.logFile)
	return string(text)
}

func waitFor(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for began := time.Now(); !happened(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > 2*time.Minute {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

func launch(t *testing.T, args ...string) *running {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	dir := t.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	must(t, err)
	defer log.Close()
	r := &running{exec.CommandContext(ctx, binary, args...), log.Name()}
	r.Env = append(os.Environ(), "TMPDIR="+dir)
	r.Stdout, r.Stderr = log, log
	must(t, r.Start())
	return r
}

// finish waits for the exit status, and returns the output, which must have the
// given parts.
func (r *running) finish(t *testing.T, status int, parts ...string) string {
	t.Helper()
	err := r.Wait()
	out := r.output()
	if r.ProcessState.ExitCode() != status || slices.ContainsFunc(parts, func(p string) bool { return !strings.Contains(out, p) }) {
		t.Fatalf("ended with %v, want status %d and the words %q:\n%s", err, status, parts, out)
	}
	return out
}

type request struct {
	ID             int64
	Email, Payload *string
	number         int // in order of arrival, from 1
	arrived        time.Time
}

// A target is an API that keeps a log of its requests.
type target struct {
	URL string

	mu         sync.Mutex
	log        []request
	open, most int // requests at once
}

func newTarget(t *testing.T, respond func(http.ResponseWriter, request)) *target {
	api := &target{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var req request
		if err := json.NewDecoder(r.Body).Decode(&req); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		api.mu.Lock()
		req.number, req.arrived = len(api.log)+1, time.Now()
		api.log = append(api.log, req)
		api.open++
		api.most = max(api.most, api.open)
		api.mu.Unlock()

		respond(w, req)

		api.mu.Lock()
		api.open--
		api.mu.Unlock()
	}))
	t.Cleanup(server.Close)
	api.URL = server.URL
	return api
}

func (api *target) requests() (log []request, mostAtOnce int) {
	api.mu.Lock()
	defer api.mu.Unlock()
	return api.log, api.most
}

func (api *target) wantEachRowOnce(t *testing.T, rows int) {
	t.Helper()
	log, _ := api.requests()
	ids := map[int64]bool{}
	for _, req := range log {
		ids[req.ID] = true
	}
	if len(log) != rows || len(ids) != rows {
		t.Errorf("%d requests for %d rows, want one for each of %d", len(log), len(ids), rows)
	}
}

// A checkpoint holds up the requests from a given one on, while a test acts.
type checkpoint struct {
	from            int
	reached, passed chan struct{}
	pass            func()
}

func newCheckpoint(t *testing.T, from int) *checkpoint {
	c := &checkpoint{from: from, reached: make(chan struct{}), passed: make(chan struct{})}
	c.pass = sync.OnceFunc(func() { close(c.passed) })
	context.AfterFunc(t.Context(), c.pass)
	return c
}

func (c *checkpoint) respond(_ http.ResponseWriter, req request) {
	if req.number == c.from {
		close(c.reached)
	}
	if req.number >= c.from {
		<-c.passed
	}
}

func (c *checkpoint) await(t *testing.T) {
	t.Helper()
	select {
	case <-c.reached:
	case <-time.After(2 * time.Minute):
		t.Fatalf("request %d never came", c.from)
	}
}
