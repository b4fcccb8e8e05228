package sim

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/rapidtest"
	"github.com/sluice/sluice/semaphore"
)

func TestMain(m *testing.M) { rapidtest.Main(m) }

const (
	latency = 10 * time.Millisecond
	sample  = 20_000
)

// patient returns a workload of the given load in erlangs, whose callers never
// give up and whose downstream never slows.
func patient(erlangs, spread float64) Workload {
	return Workload{
		Rate: erlangs / latency.Seconds(), Clump: 1, Deadline: time.Hour,
		Latency: latency, Spread: spread, Capacity: 1000, Seed: 1,
	}
}

// near allows a share of want for the error of the sample.
func near(t *testing.T, what string, got, want, share float64) {
	t.Helper()
	t.Logf("%s: %.4g, in theory %.4g", what, got, want)
	if !(math.Abs(got-want) <= share*want) {
		t.Errorf("%s is off by more than %v%%", what, 100*share)
	}
}

func erlangB(servers int, erlangs float64) float64 {
	b := 1.0
	for n := 1; n <= servers; n++ {
		b = erlangs * b / (float64(n) + erlangs*b)
	}
	return b
}

func TestDrawHasTheRateMeanAndSpreadAskedFor(t *testing.T) {
	w := patient(5, 6)
	w.Clump = 4
	calls := w.Draw(200_000)
	var times []float64
	var total float64
	for i, c := range calls {
		times, total = append(times, c.Work.Seconds()), total+c.Work.Seconds()
		if i%w.Clump > 0 && c.At != calls[i-1].At+1 {
			t.Fatalf("call %d is not with its clump", i)
		}
	}
	slices.Sort(times)
	n := len(calls)
	near(t, "rate", float64(n)/calls[n-1].At.Seconds(), w.Rate, 0.02)
	near(t, "mean", total/float64(n), latency.Seconds(), 0.02)
	near(t, "spread", times[n*99/100]/times[n/2], w.Spread, 0.03)
}

// The semaphore's own counts, as arrivals find them, are the other side of the
// law: Poisson arrivals see the averages over time.
func TestLittlesLawHoldsForQueueAndSlots(t *testing.T) {
	w := patient(3.2, 3)
	var waiting, inUse float64
	r := w.Serve(w.Draw(sample), func() (Do, func()) {
		s := semaphore.NewWeighted(4)
		return func(ctx context.Context, work Work) error {
			stats := s.Stats()
			waiting += float64(stats.Waiting) / sample
			inUse += float64(stats.InUse) / sample
			return s.Do(ctx, 1, work)
		}, func() {}
	})
	near(t, "throughput", r.Throughput, w.Rate, 0.02)
	near(t, "callers waiting", waiting, r.Throughput*r.MeanWait.Seconds(), 0.06)
	near(t, "slots in use", r.InUse, w.InFlight(), 0.02)
	near(t, "slots in use, by Stats", inUse, r.InUse, 0.02)
}

// Erlang's loss formula holds whatever the spread.
func TestRefusalsWithoutAQueueFollowErlangB(t *testing.T) {
	for _, spread := range []float64{1, 5} {
		t.Run(fmt.Sprint("spread=", spread), func(t *testing.T) {
			w, want := patient(10, spread), erlangB(8, 10)
			r := w.Serve(w.Draw(sample), Semaphore(8, semaphore.WithMaxWait(0)))
			near(t, "share refused", r.Refused, want, 0.04)
			near(t, "throughput", r.Throughput, w.Rate*(1-want), 0.02)
		})
	}
}

func TestWaitsFollowErlangC(t *testing.T) {
	const servers, erlangs = 3, 1.5
	w := patient(erlangs, 1)
	calls, random := w.Draw(sample), rand.New(rand.NewPCG(1, 2))
	for i := range calls {
		calls[i].Work = time.Duration(random.ExpFloat64() * float64(latency))
	}
	b := erlangB(servers, erlangs)
	queued := b / (1 - erlangs/servers*(1-b))
	scale := latency.Seconds() / (servers - erlangs) // the mean wait of those who queue

	for name, l := range map[string]Limiter{
		"semaphore": Semaphore(servers),
		"xsync":     XSync(servers),
		"pool":      Pool(servers, time.Second, time.Hour),
	} {
		t.Run(name, func(t *testing.T) {
			r := w.Serve(calls, l)
			near(t, "mean wait", r.MeanWait.Seconds(), queued*scale, 0.1)
			near(t, "p99 wait", r.P99Wait.Seconds(), math.Log(100*queued)*scale, 0.1)
		})
	}
}

// A bucket of burst 1 is one server that takes a token's time for each call.
func TestBucketOfOneIsAServerWithFixedTimes(t *testing.T) {
	const load = 0.5
	w := patient(load, 1)
	calls, perSecond := w.Draw(sample), 1/latency.Seconds()
	near(t, "share refused", w.Serve(calls, BucketAllow(perSecond, 1)).Refused, erlangB(1, load), 0.04)
	pollaczekKhinchine := load / (2 * (1 - load)) * latency.Seconds()
	near(t, "mean wait", w.Serve(calls, BucketWait(perSecond, 1)).MeanWait.Seconds(), pollaczekKhinchine, 0.08)
}

// One processor, shared equally, holds load/(1-load) jobs whatever their spread.
func TestDownstreamSharesItsCapacity(t *testing.T) {
	const load = 0.6
	w := patient(load, 3)
	w.Capacity = 1
	near(t, "calls under way", w.Serve(w.Draw(sample), Semaphore(sample)).InUse, load/(1-load), 0.08)
}
