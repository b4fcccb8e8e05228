// Package server_test builds examples/server and runs it on real databases.
package server_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/integration/testserver"
)

var binary string

func TestMain(m *testing.M) {
	var remove func()
	binary, remove = testserver.BuildExample("server")
	defer remove()
	m.Run()
}

// A service is the running program, with one connection to its database.
type service struct {
	url   string
	proxy *testserver.Proxy // between the two
}

func onEachEngine(t *testing.T, test func(*testing.T, service)) {
	t.Parallel()
	for _, engine := range testserver.Engines {
		t.Run(engine.Name, func(t *testing.T) {
			t.Parallel()
			d := engine.Shared(t)
			proxy := testserver.NewProxy(t, d.Addr)
			program := testserver.Start(t, testserver.Spec{
				Command: func(_, port string) []string {
					return []string{binary, "-addr", "127.0.0.1:" + port, "-dsn", d.DSNAt(proxy.Addr), "-conns", "1"}
				},
				Ready: "listening",
			})
			test(t, service{"http://" + program.Addr, proxy})
		})
	}
}

type reply struct {
	status                     int
	location, retryAfter, body string
	err                        error
}

func (s service) call(method, path, body string) reply {
	req, err := http.NewRequest(method, s.url+path, strings.NewReader(body))
	if err != nil {
		return reply{err: err}
	}
	resp, err := (&http.Client{Timeout: time.Minute}).Do(req)
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header.Get("Location"), resp.Header.Get("Retry-After"), string(text), err}
}

// settled repeats a GET while the pool is still making its connection.
func (s service) settled(path string) reply {
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		if got := s.call(http.MethodGet, path, ""); got.status != http.StatusServiceUnavailable || time.Since(began) > time.Minute {
			return got
		}
	}
}

func TestNoteComesBackAsWritten(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s service) {
		const text = `"text":"it's \"?\" $1 \\ 日本語 🌊"`
		made := s.call(http.MethodPost, "/notes", "{"+text+"}")
		if made.status != http.StatusCreated {
			t.Fatalf("got %+v", made)
		}
		for _, path := range []string{made.location, strings.Replace(made.location, "/notes/", "/notes?id=", 1)} {
			if got := s.settled(path); got.status != http.StatusOK || !strings.Contains(got.body, text) {
				t.Errorf("%s gave %+v", path, got)
			}
		}
	})
}

func TestEveryoneIsAnsweredWhileTheDatabaseHangsAndServedAfterwards(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s service) {
		const absent, callers = "/notes/ABSENT", 5
		s.proxy.Set(testserver.Hang)
		replies := make(chan reply)
		for range callers {
			go func() { replies <- s.call(http.MethodGet, absent, "") }()
		}
		refused := 0
		for range callers {
			switch got := <-replies; {
			case got.status == http.StatusServiceUnavailable && got.retryAfter == "1":
				refused++
			case got.status != http.StatusGatewayTimeout:
				t.Errorf("got %+v", got)
			}
		}
		if refused < callers-1 {
			t.Errorf("%d of %d got 503, want all but the one who had the connection", refused, callers)
		}

		s.proxy.Set(testserver.Fault{})
		s.proxy.Cut()
		if got := s.settled(absent); got.status != http.StatusNotFound {
			t.Errorf("afterwards, got %+v", got)
		}
	})
}
