package main

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/examples/internal/database"
	"github.com/sluice/sluice/internal/rapidtest"
)

// With this variable set, the test binary is the program.
const beMain = "BATCHSYNC_TEST_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(beMain) != "" {
		main()
		return
	}
	rapidtest.Main(m)
}

// fataler is what the helpers need of testing.TB and rapid.T.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func check(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// eventually waits for something that another process is about to do.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

// A process is the program, run for real.
type process struct {
	*exec.Cmd
	stdout, stderr output
	tempDir        string
}

type output struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}

func command(t testing.TB, args ...string) *process {
	t.Helper()
	self, err := os.Executable()
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	p := &process{Cmd: exec.CommandContext(ctx, self, args...), tempDir: t.TempDir()}
	p.Dir = p.tempDir
	p.Env = append(os.Environ(), beMain+"=1", "TMPDIR="+p.tempDir, "GORACE=atexit_sleep_ms=0")
	p.Stdout, p.Stderr = &p.stdout, &p.stderr
	t.Cleanup(func() {
		cancel()
		_ = p.Wait() // only a test that has failed leaves it running
	})
	return p
}

func start(t testing.TB, args ...string) *process {
	t.Helper()
	p := command(t, args...)
	check(t, p.Start())
	return p
}

// wantExit waits for the given exit status, which is -1 after a fatal signal.
func (p *process) wantExit(t testing.TB, status int) *process {
	t.Helper()
	err := p.Wait()
	if p.ProcessState.ExitCode() != status {
		t.Fatalf("ended with %v, want status %d\n%s%s", err, status, &p.stderr, &p.stdout)
	}
	return p
}

// newFile makes an SQLite file with n pending users, and runs statements on it.
func newFile(t testing.TB, n int, statements ...string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "users.db")
	db := openUsers(t, file, n)
	defer db.Close()
	for _, s := range statements {
		_, err := db.Exec(s)
		check(t, err)
	}
	return file
}

func openUsers(t fataler, file string, n int) *database.DB {
	t.Helper()
	db, err := database.Open(context.Background(), file, "", connections)
	check(t, err)
	_, err = fillIfMissing(context.Background(), db, n)
	check(t, err)
	return db
}

func statusesIn(t fataler, file string) map[int64]string {
	t.Helper()
	db := openUsers(t, file, 0)
	defer db.Close()
	return statuses(t, db)
}

func statuses(t fataler, db *database.DB) map[int64]string {
	t.Helper()
	rows, err := db.Query("SELECT id, status FROM users")
	check(t, err)
	defer rows.Close()
	all := map[int64]string{}
	for rows.Next() {
		var id int64
		var s sql.NullString
		check(t, rows.Scan(&id, &s))
		all[id] = s.String
	}
	check(t, rows.Err())
	return all
}

// counts maps each status to its number of rows.
type counts map[string]int

func count(statuses map[int64]string) counts {
	c := counts{}
	for _, s := range statuses {
		c[s]++
	}
	return c
}

func wantCounts(t fataler, statuses map[int64]string, want counts) {
	t.Helper()
	if got := count(statuses); !maps.Equal(got, want) {
		t.Fatalf("the table has %v, want %v", got, want)
	}
}

func wantText(t fataler, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

// A call is one request, as the API saw it.
type call struct {
	*http.Request
	body    string
	id      int64
	n       int // among all calls, from 1
	attempt int // among the calls for this id, from 1
	at      time.Time
	reply   http.Header
}

// A recorder is an API that notes its calls, and leaves the status to a test.
type recorder struct {
	answer func(call) int // nil: 200

	mu           sync.Mutex
	calls        []call
	perID        map[int64]int
	active, peak int
}

func (r *recorder) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	var u struct{ ID int64 }
	if json.Unmarshal(body, &u) != nil {
		return // a killed process's last words, or a followed redirect
	}

	r.mu.Lock()
	if r.perID == nil {
		r.perID = map[int64]int{}
	}
	r.perID[u.ID]++
	c := call{req, string(body), u.ID, len(r.calls) + 1, r.perID[u.ID], time.Now(), w.Header()}
	r.calls = append(r.calls, c)
	r.active++
	r.peak = max(r.peak, r.active)
	r.mu.Unlock()

	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.active--
	}()
	if r.answer != nil {
		w.WriteHeader(r.answer(c))
	}
}

// RoundTrip makes the recorder an API without a network, for virtual time.
func (r *recorder) RoundTrip(req *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	r.ServeHTTP(w, req)
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	resp := w.Result()
	resp.Request = req
	return resp, nil
}

// seen returns a copy of what has been recorded.
func (r *recorder) seen() *recorder {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &recorder{calls: r.calls, perID: maps.Clone(r.perID), active: r.active, peak: r.peak}
}

func (r *recorder) wantEachOnce(t fataler, rows int) {
	t.Helper()
	if s := r.seen(); len(s.calls) != rows || len(s.perID) != rows {
		t.Fatalf("the API saw %d calls for %d rows, want one for each of %d", len(s.calls), len(s.perID), rows)
	}
}

// serve puts a recorder on loopback.
func serve(t *testing.T, answer func(call) int) (r *recorder, url string) {
	r = &recorder{answer: answer}
	server := httptest.NewServer(r)
	t.Cleanup(server.Close)
	return r, server.URL
}

// holdAfter answers n calls, and holds later ones until release is closed.
func holdAfter(n int, release <-chan struct{}) func(call) int {
	return func(c call) int {
		if c.n > n {
			select {
			case <-release:
			case <-c.Context().Done():
			}
		}
		return http.StatusOK
	}
}
