package sim

import (
	"slices"
	"time"
)

// A Result describes a run in its steady state: from the end of the warm-up,
// which is the first fifth of the calls, until the last call arrives.
type Result struct {
	Throughput float64 // calls that ended in time, a second
	Refused    float64 // the share of calls that the limiter turned away
	Late       float64 // the share that met their deadline, waiting or working
	InUse      float64 // the mean number of calls at the downstream
	Peak       int     // the greatest number, over the whole run

	// These are of all callers, whether or not they were admitted.
	MeanWait, P99Wait time.Duration
	P99Total          time.Duration // waiting and working
}

type outcome int

const (
	served outcome = iota
	refused
	late
)

// A record is what became of one call. Only whoever holds the call writes it.
type record struct {
	arrived, started, ended time.Duration
	wait                    time.Duration
	admitted                bool
	outcome                 outcome
}

func summarize(records []record) Result {
	steady := records[len(records)/5:]
	from, to := steady[0].arrived, steady[len(steady)-1].arrived

	var useful, busy float64
	for _, r := range records {
		if r.outcome == served && r.ended > from && r.ended <= to {
			useful++
		}
		if r.admitted {
			busy += max(0, min(r.ended, to)-max(r.started, from)).Seconds()
		}
	}

	var outcomes [late + 1]float64
	var waited float64
	waits, totals := make([]time.Duration, len(steady)), make([]time.Duration, len(steady))
	for i, r := range steady {
		outcomes[r.outcome]++
		waited += float64(r.wait)
		waits[i], totals[i] = r.wait, r.wait
		if r.admitted {
			totals[i] += r.ended - r.started
		}
	}

	span, n := (to - from).Seconds(), float64(len(steady))
	return Result{
		Throughput: useful / span,
		Refused:    outcomes[refused] / n,
		Late:       outcomes[late] / n,
		InUse:      busy / span,
		MeanWait:   time.Duration(waited / n),
		P99Wait:    p99(waits),
		P99Total:   p99(totals),
	}
}

func p99(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)*99/100]
}

// mostHeld returns the most items that had started and were not yet delivered.
// Both lists are in order of time.
func mostHeld(records []record, deliveries []time.Duration) (most int) {
	delivered := 0
	for i, r := range records {
		for delivered < len(deliveries) && deliveries[delivered] <= r.started {
			delivered++
		}
		most = max(most, i+1-delivered)
	}
	return most
}
