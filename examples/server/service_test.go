package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// open starts the service on SQLite. Its callers are in a synctest bubble, where
// its waits are exact and cost nothing.
func open(t *testing.T, args ...string) *service {
	svc := must(newService(t.Context(), must(parseFlags(args))))
	t.Cleanup(func() { svc.db.Close() })
	return svc
}

// exhaust borrows the only connection of a service opened with -conns 1.
func (s *service) exhaust(t *testing.T) (release func()) {
	conn := must(s.db.Conn(context.Background()))
	release = func() { conn.Close() }
	t.Cleanup(release)
	return release
}

func (s *service) do(r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	s.ServeHTTP(w, r)
	return w
}

func (s *service) get(path string) *httptest.ResponseRecorder {
	return s.do(httptest.NewRequest(http.MethodGet, path, nil))
}

func (s *service) post(body string) *httptest.ResponseRecorder {
	return s.do(httptest.NewRequest(http.MethodPost, "/notes", strings.NewReader(body)))
}

func decode[T any](t *testing.T, w *httptest.ResponseRecorder, status int) (v T) {
	t.Helper()
	if err := json.Unmarshal(w.Body.Bytes(), &v); err != nil || w.Code != status || w.Header().Get("Content-Type") != "application/json" {
		t.Errorf("got %d %q, want %d and JSON", w.Code, w.Body, status)
	}
	return v
}

// wantFailure checks, too, that the client learns no more than the status.
func wantFailure(t *testing.T, w *httptest.ResponseRecorder, status int, retryAfter string) {
	t.Helper()
	text := decode[map[string]string](t, w, status)["error"]
	if got := w.Header().Get("Retry-After"); got != retryAfter || text != http.StatusText(status) {
		t.Errorf("got %q with Retry-After %q, want %d with %q", text, got, status, retryAfter)
	}
}

func (s *service) wantMetrics(t *testing.T, lines ...string) {
	t.Helper()
	page := strings.Split(s.get("/metrics").Body.String(), "\n")
	for _, line := range lines {
		if !slices.Contains(page, line) {
			t.Errorf("/metrics lacks %s", line)
		}
	}
}

func TestNotesComeBackAsWrittenAfterARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		file := filepath.Join(t.TempDir(), "notes.db")
		s := open(t, "-db", file)
		var want []note
		query := "/notes?"
		for _, text := range []string{"hello", "'); DROP TABLE sluice_notes; -- ?", "日本語 🌊\n"} {
			w := s.post(string(must(json.Marshal(note{Text: text}))))
			made := note{decode[note](t, w, http.StatusCreated).ID, text}
			if got := decode[note](t, s.get(w.Header().Get("Location")), http.StatusOK); got != made {
				t.Errorf("got %v, want %v", got, made)
			}
			want, query = append(want, made), query+"&id="+made.ID
		}
		s.db.Close()

		s = open(t, "-db", file)
		if got := decode[[]note](t, s.get(query), http.StatusOK); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		s.wantMetrics(t, `sluice_dispatcher_succeeded_total{name="lookups"} 3`)
	})
}

func TestBadRequestsAreTheClientsFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t)
		for _, body := range []string{"", "{", "{}", "null", `{"text":1}`, `{"text":"\u0000"}`, `{"text":"a"} more`} {
			decode[struct{}](t, s.post(body), http.StatusBadRequest)
		}
		decode[struct{}](t, s.post(`{"text":"`+strings.Repeat("a", maxBody)+`"}`), http.StatusRequestEntityTooLarge)
		decode[struct{}](t, s.get("/notes"), http.StatusBadRequest)
		decode[struct{}](t, s.get("/notes?"+strings.Repeat("id=A&", maxIDs+1)), http.StatusBadRequest)
		for _, path := range []string{"/notes/ABSENT", "/notes/%00%ff", "/notes?id=ABSENT"} {
			wantFailure(t, s.get(path), http.StatusNotFound, "")
		}
	})
}

func TestDatabaseErrorIsNotShown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t)
		must(s.db.Exec("DROP TABLE sluice_notes"))
		wantFailure(t, s.get("/notes/A"), http.StatusInternalServerError, "")
	})
}

func TestEachClientHasItsOwnRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, "-rate", "0.4", "-burst", "1")
		wantFailure(t, s.get("/notes/A"), http.StatusNotFound, "")
		wantFailure(t, s.get("/notes/A"), http.StatusTooManyRequests, "3")
		other := httptest.NewRequest(http.MethodGet, "/notes/A", nil)
		other.RemoteAddr = "192.0.2.2:1234"
		wantFailure(t, s.do(other), http.StatusNotFound, "")
		s.wantMetrics(t, `http_requests_total{code="429"} 1`, `sluice_keyed_keys{name="clients"} 2`)
	})
}

func TestExhaustedPoolGives503PromptlyAndRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, "-conns", "1")
		release := s.exhaust(t)
		start := time.Now()
		var wg sync.WaitGroup
		wg.Go(func() { wantFailure(t, s.get("/notes/A"), http.StatusServiceUnavailable, "1") })
		wg.Go(func() { wantFailure(t, s.get("/notes?id=A"), http.StatusServiceUnavailable, "1") })
		wg.Go(func() { wantFailure(t, s.post(`{"text":"a"}`), http.StatusServiceUnavailable, "1") })
		wg.Wait()
		if took := time.Since(start); took > time.Second {
			t.Errorf("took %v", took)
		}
		s.wantMetrics(t, `sluice_pool_rejected_total{name="db"} 3`, `sluice_pool_wait_duration_seconds_count{name="db",outcome="overloaded"} 3`)
		release()
		decode[note](t, s.post(`{"text":"a"}`), http.StatusCreated)
	})
}

func TestFullGateShedsWhileHealthAndMetricsAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, "-conns", "1", "-concurrency", "2")
		s.exhaust(t)
		var wg sync.WaitGroup
		for range 50 {
			wg.Go(func() { wantFailure(t, s.get("/notes/A"), http.StatusServiceUnavailable, "1") })
		}
		synctest.Wait()
		s.wantMetrics(t, `sluice_semaphore_in_use{name="requests"} 2`, `sluice_semaphore_waiting{name="requests"} 48`)
		if w := s.get("/healthz"); w.Code != http.StatusOK {
			t.Errorf("/healthz gave %d", w.Code)
		}
		wg.Wait()
		s.wantMetrics(t, `http_requests_total{code="503"} 50`,
			`sluice_semaphore_wait_duration_seconds_bucket{name="requests",outcome="overloaded",le="0.5"} 48`)
	})
}

func TestReadsGetThroughAFloodOfWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, "-concurrency", "4", "-writes", "1", "-burst", "1")
		var wg sync.WaitGroup
		for i := range 20 {
			r := httptest.NewRequest(http.MethodPost, "/notes", strings.NewReader(`{"text":"a"}`))
			r.RemoteAddr = fmt.Sprintf("198.51.100.%d:1234", i)
			wg.Go(func() { s.do(r) })
		}
		synctest.Wait()
		wantFailure(t, s.get("/notes/A"), http.StatusNotFound, "")
		wg.Wait()
		s.wantMetrics(t, `http_requests_total{code="201"} 3`, `sluice_tokenbucket_rejected_total{name="writes"} 17`,
			`sluice_tokenbucket_wait_duration_seconds_count{name="writes",outcome="granted"} 2`)
	})
}

func TestSlowUploadHoldsNoSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := open(t, "-concurrency", "1")
		body, stalled := io.Pipe()
		defer stalled.Close()
		go s.do(httptest.NewRequest(http.MethodPost, "/notes", body))
		synctest.Wait()
		wantFailure(t, s.get("/notes/A"), http.StatusNotFound, "")
	})
}

func TestWorkThatHangsIsCutShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hung := service{Handler: withTimeout(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			replyFailure(w, r, r.Context().Err())
		}))}
		wantFailure(t, hung.get("/"), http.StatusGatewayTimeout, "")
	})
}
