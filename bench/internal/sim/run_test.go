package sim

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/semaphore"
)

func TestEachCallIsServedRefusedOrLate(t *testing.T) {
	const ms = time.Millisecond
	w := Workload{Deadline: 100 * ms, Capacity: 1}
	got := w.Serve([]Call{
		{0, 10 * ms},          // the warm-up
		{1000 * ms, 500 * ms}, // late: it gives up its slot at 1100
		{1060 * ms, 30 * ms},  // waits 40 and is served
		{1070 * ms, 10 * ms},  // refused, as the queue is full
		{2000 * ms, 10 * ms},  // served, after the span that is measured
	}, Semaphore(1, semaphore.WithMaxWaiters(1)))

	near(t, "slots in use", got.InUse, 0.13, 1e-9)
	want := Result{
		Throughput: 1, Refused: 0.25, Late: 0.25, InUse: got.InUse, Peak: 1,
		MeanWait: 10 * ms, P99Wait: 40 * ms, P99Total: 100 * ms,
	}
	if got != want {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

// Round numbers, clumps and overload are what make events fall together.
func TestSeedAloneDecidesTheResult(t *testing.T) {
	const deadline = 4 * latency
	serve := func(l Limiter) func(Workload, []Call) Result {
		return func(w Workload, calls []Call) Result { return w.Serve(calls, l) }
	}
	for name, run := range map[string]func(Workload, []Call) Result{
		"semaphore": serve(Semaphore(6, semaphore.WithShedding(latency, deadline/2))),
		"xsync":     serve(XSync(6)),
		"pool":      serve(Pool(6, deadline/2, deadline/2)),
		"bucket":    serve(BucketWait(500, 3)),
		"stream":    func(w Workload, calls []Call) Result { return w.Stream(calls, 6, dispatcher.WithWindow(14)) },
	} {
		t.Run(name, func(t *testing.T) {
			for _, spread := range []float64{1, 8} {
				w := patient(8, spread)
				w.Clump, w.Capacity, w.Deadline = 5, 4, deadline
				first := run(w, w.Draw(1500))
				if again := run(w, w.Draw(1500)); again != first {
					t.Errorf("spread %v:\nfirst %+v\nthen  %+v", spread, first, again)
				}
				if w.Seed++; spread > 1 && run(w, w.Draw(1500)) == first {
					t.Error("another seed changes nothing")
				}
			}
		})
	}
}

// In the model an item starts when a slot is free and the item a window before
// it has been delivered.
func TestStreamMatchesAPlainModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 6).Draw(t, "limit")
		window := rapid.IntRange(limit, 8*limit).Draw(t, "window")
		w := patient(1, rapid.Float64Range(1, 50).Draw(t, "spread"))
		w.Seed = rapid.Uint64().Draw(t, "seed")
		calls := w.Draw(100)

		free := make([]time.Duration, limit)
		var records []record
		var deliveries []time.Duration
		var delivered time.Duration
		peak := 0
		for i, c := range calls {
			slices.Sort(free)
			start := free[0]
			if i >= window {
				start = max(start, deliveries[i-window])
			}
			end := start + c.Work
			free[0], delivered = end, max(delivered, end)
			deliveries = append(deliveries, delivered)
			records = append(records, record{arrived: start, started: start, ended: end, wait: delivered - end, admitted: true})
			peak = max(peak, len(deliveries)-slices.IndexFunc(deliveries, func(d time.Duration) bool { return d > start }))
		}

		got, want := w.Stream(calls, limit, dispatcher.WithWindow(window)), summarize(records)
		want.Peak = peak
		if got != want || math.IsNaN(got.Throughput) {
			t.Errorf("got  %+v\nwant %+v", got, want)
		}
	})
}
