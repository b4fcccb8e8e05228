package main

// This file exports sluice's figures to Prometheus. It uses nothing else in this
// program, so it can be copied whole. Each limit is given a name, which becomes
// its "name" label; using one twice for the same kind of limit panics.

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

type metrics struct{ registry *prometheus.Registry }

func newMetrics() metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return metrics{registry}
}

func (m metrics) handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
}

// countResponses goes outside the middleware, to see its 429s and 503s.
func (m metrics) countResponses(next http.Handler) http.Handler {
	responses := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "http_requests_total",
		Help: "Requests answered, by status code.",
	}, []string{"code"})
	m.registry.MustRegister(responses)

	// These start at 0, or rate() would miss the first burst of refusals.
	responses.WithLabelValues("429")
	responses.WithLabelValues("503")
	return promhttp.InstrumentHandlerCounter(responses, next)
}

// onWait returns an OnWait hook that feeds a histogram. The kind is "semaphore",
// "tokenbucket", "keyed" or "pool".
func (m metrics) onWait(kind, name string) func(time.Duration, error) {
	waits := prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:        prometheus.BuildFQName("sluice", kind, "wait_duration_seconds"),
		Help:        "Time in the queue, of the callers who had to queue.",
		ConstLabels: prometheus.Labels{"name": name},
		Buckets:     []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10},
	}, []string{"outcome"})
	m.registry.MustRegister(waits)

	// Each series starts at 0, or rate() would miss its first events.
	granted, overloaded := waits.WithLabelValues("granted"), waits.WithLabelValues("overloaded")
	abandoned, failed := waits.WithLabelValues("abandoned"), waits.WithLabelValues("failed")
	return func(d time.Duration, err error) {
		outcome := failed
		switch {
		case err == nil:
			outcome = granted
		case errors.Is(err, sluice.ErrOverloaded):
			outcome = overloaded
		case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
			outcome = abandoned
		}
		outcome.Observe(d.Seconds())
	}
}

func (m metrics) watchSemaphore(name string, stats func() semaphore.Stats) {
	m.watch("semaphore", name, func() []figure {
		s := stats()
		return append(queueFigures(s.Waiting, s.Rejected, s.WaitTime), []figure{
			{"limit", "Weight that may be held at once.", float64(s.Limit)},
			{"in_use", "Weight held.", float64(s.InUse)},
		}...)
	})
}

func (m metrics) watchBucket(name string, stats func() tokenbucket.Stats) {
	m.watch("tokenbucket", name, func() []figure {
		s := stats()
		return append(queueFigures(s.Waiting, s.Rejected, s.WaitTime), []figure{
			{"refill_tokens_per_second", "The rate.", float64(s.Rate)},
			{"burst_tokens", "Tokens in a full bucket.", float64(s.Burst)},
			{"tokens", "The balance; negative in debt.", s.Tokens},
			{"pause_remaining_seconds", "What is left of a pause.", s.Paused.Seconds()},
		}...)
	})
}

func (m metrics) watchKeyed(name string, stats func() tokenbucket.KeyedStats) {
	m.watch("keyed", name, func() []figure {
		s := stats()
		return append(queueFigures(s.Waiting, s.Rejected, s.WaitTime), []figure{
			{"keys", "Keys that have a bucket.", float64(s.Keys)},
			{"keys_refused_total", "Calls with a new key that found the table full.", float64(s.KeysRefused)},
		}...)
	})
}

func (m metrics) watchPool(name string, stats func() pool.Stats) {
	m.watch("pool", name, func() []figure {
		s := stats()
		return append(queueFigures(s.Waiting, s.Rejected, s.WaitTime), []figure{
			{"limit", "Resources that may be alive at once.", float64(s.Limit)},
			{"in_use", "Resources lent out.", float64(s.InUse)},
			{"idle", "Resources ready to lend.", float64(s.Idle)},
			{"creating", "Resources being made.", float64(s.Creating)},
			{"checking", "Resources being checked for queued callers.", float64(s.Checking)},
			{"closing", "Resources being closed.", float64(s.Closing)},
			{"waits_total", "Callers who had to queue.", float64(s.Waits)},
			{"creations_total", "Resources made.", float64(s.Created)},
			{"closed_total", "Resources closed, for any reason.", float64(s.Closed)},
			{"idled_out_total", "Resources closed for lying unused.", float64(s.IdledOut)},
			{"expired_total", "Resources closed for their age.", float64(s.Expired)},
			{"leaked_total", "Leases dropped without a release.", float64(s.Leaked)},
		}...)
	})
}

func (m metrics) watchDispatcher(name string, stats func() dispatcher.Stats) {
	m.watch("dispatcher", name, func() []figure {
		s := stats()
		return []figure{
			{"running", "Slots held.", float64(s.Running)},
			{"taken_total", "Items taken from the input.", float64(s.Taken)},
			{"succeeded_total", "Items that succeeded.", float64(s.Succeeded)},
			{"failed_total", "Items that failed for good.", float64(s.Failed)},
			{"retried_total", "Attempts after an item's first.", float64(s.Retried)},
		}
	})
}

func queueFigures(waiting, rejected int64, waited time.Duration) []figure {
	return []figure{
		{"waiting", "Callers in the queue.", float64(waiting)},
		{"rejected_total", "Calls that failed with ErrOverloaded.", float64(rejected)},
		{"waited_seconds_total", "Time spent in waits that have ended.", waited.Seconds()},
	}
}

// A figure is a counter if its name ends in _total, and otherwise a gauge.
type figure struct {
	name, help string
	value      float64
}

// watch calls read once for each scrape, so requests pay nothing for it.
func (m metrics) watch(kind, name string, read func() []figure) {
	m.registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for _, f := range read() {
			valueType := prometheus.GaugeValue
			if strings.HasSuffix(f.name, "_total") {
				valueType = prometheus.CounterValue
			}
			desc := prometheus.NewDesc(prometheus.BuildFQName("sluice", kind, f.name), f.help, nil, prometheus.Labels{"name": name})
			out <- prometheus.MustNewConstMetric(desc, valueType, f.value)
		}
	}))
}
