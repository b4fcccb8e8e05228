package workload

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
)

// Middleware times requests that wrap admits to an empty handler. They come
// from the given number of IPv4 clients in turn, with a cancellable context.
func Middleware(b *testing.B, goroutines, clients int, wrap func(http.Handler) http.Handler) {
	h := wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	peers := make([]string, clients)
	for i := range peers {
		peers[i] = fmt.Sprintf("10.%d.%d.%d:50000", i>>16, byte(i>>8), byte(i))
	}
	Parallel(b, goroutines, func(_, n int) {
		w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(b.Context(), http.MethodGet, "/", nil)
		for i := range n {
			r.RemoteAddr = peers[i%clients]
			h.ServeHTTP(w, r)
		}
		if w.Code != http.StatusOK {
			b.Errorf("a request was refused with %d", w.Code)
		}
	})
}

// The service that HTTPOverload loads. Its handler calls a backend that works on
// HTTPWorkers requests at once and queues the rest. Like a database that has
// been sent a query, the backend does not learn that a client has given up.
const (
	HTTPWorkers     = 10
	HTTPServiceTime = 25 * time.Millisecond

	httpCapacity = float64(HTTPWorkers * time.Second / HTTPServiceTime) // requests a second
	httpPatience = 250 * time.Millisecond
	httpRun      = 3 * time.Second
)

// An HTTPOutcome is what the clients of one HTTPOverload run saw.
type HTTPOutcome struct {
	Goodput               float64 // answers in time, as a share of the backend's capacity
	Sent, Refused, Failed int     // Failed is those that timed out or broke
	MidMemory, EndMemory  float64 // MB of live heap and stacks, clients included

	// Lag is the latest that a request was sent. The clients share the server's
	// CPUs; if Lag nears their patience, the machine was overloaded, and not
	// only the backend.
	Lag time.Duration
}

// HTTPOverload offers the service behind wrap a multiple of its capacity, over
// HTTP/1.1 on loopback, and reports the outcome as metrics. The loop is open:
// requests arrive at random, however the earlier ones fare.
func HTTPOverload(b *testing.B, load float64, wrap func(http.Handler) http.Handler) HTTPOutcome {
	backend, over := make(chan struct{}, HTTPWorkers), make(chan struct{})
	server := httptest.NewServer(wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		select {
		case backend <- struct{}{}:
			time.Sleep(HTTPServiceTime)
			<-backend
			fmt.Fprint(w, "ok")
		case <-over:
		}
	})))
	defer server.Close()
	defer close(over)
	client := server.Client()
	client.Timeout = httpPatience
	client.Transport.(*http.Transport).MaxIdleConnsPerHost = 4096

	var (
		wg        sync.WaitGroup
		mu        sync.Mutex // guards latencies, and out's Refused, Failed and Lag
		latencies = make([]time.Duration, 0, int(httpCapacity*httpRun.Seconds()))
		out       HTTPOutcome
	)
	start := time.Now()
	wg.Go(func() {
		time.Sleep(httpRun / 2)
		out.MidMemory = liveMegabytes()
	})
	arrivals := rand.New(rand.NewPCG(1, 2))
	for at := time.Duration(0); at < httpRun; at += time.Duration(arrivals.ExpFloat64() / (load * httpCapacity) * 1e9) {
		time.Sleep(at - time.Since(start))
		out.Sent++
		wg.Go(func() {
			lag := time.Since(start) - at
			status := statusOf(client, server.URL)
			// Latency counts from when the request was due, so that a stall of
			// this loop is not hidden.
			now := time.Since(start)
			mu.Lock()
			defer mu.Unlock()
			out.Lag = max(out.Lag, lag)
			switch {
			case status == http.StatusServiceUnavailable:
				out.Refused++
			case status != http.StatusOK || now-at > httpPatience:
				out.Failed++
			case now <= httpRun: // what drains afterwards would flatter the rate
				latencies = append(latencies, now-at)
			}
		})
	}
	out.EndMemory = liveMegabytes()
	wg.Wait()

	out.Goodput = float64(len(latencies)) / (httpCapacity * httpRun.Seconds())
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*out.Goodput, "%capacity")
	b.ReportMetric(100*float64(out.Refused)/float64(out.Sent), "%refused")
	b.ReportMetric(100*float64(out.Failed)/float64(out.Sent), "%timeout")
	b.ReportMetric(out.MidMemory, "MB_midway")
	b.ReportMetric(out.EndMemory, "MB_at_end")
	b.ReportMetric(out.Lag.Seconds()*1e3, "lag-ms")
	if slices.Sort(latencies); len(latencies) > 0 {
		b.ReportMetric(latencies[len(latencies)*99/100].Seconds()*1e3, "p99-ms")
	}
	return out
}

// statusOf returns 0 for a request that got no whole answer.
func statusOf(client *http.Client, url string) int {
	resp, err := client.Get(url)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		return 0
	}
	return resp.StatusCode
}

func liveMegabytes() float64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc+m.StackInuse) / 1e6
}
