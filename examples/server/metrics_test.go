package main

import (
	"context"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/sluice/sluice"
)

// wantEveryField fails when a package's Stats has a field that watch leaves out.
func wantEveryField[S any](t *testing.T, watch func(metrics, string, func() S)) {
	t.Helper()
	var stats S
	fields := reflect.ValueOf(&stats).Elem()
	missing := map[float64]string{}
	for field, v := range fields.Fields() {
		n := float64(len(missing) + 1)
		missing[n] = field.Name
		if field.Type == reflect.TypeFor[time.Duration]() {
			n *= float64(time.Second)
		}
		v.Set(reflect.ValueOf(n).Convert(field.Type))
	}
	m := newMetrics()
	watch(m, "one", func() S { return stats })
	watch(m, "another", func() S { return stats })
	for _, family := range must(m.registry.Gather()) {
		if strings.HasPrefix(family.GetName(), "sluice_") {
			delete(missing, family.Metric[0].GetGauge().GetValue()+family.Metric[0].GetCounter().GetValue())
		}
	}
	if len(missing) > 0 {
		t.Errorf("%T has fields with no metric: %v", stats, missing)
	}
}

func TestEveryFieldOfEveryStatsIsExported(t *testing.T) {
	wantEveryField(t, metrics.watchSemaphore)
	wantEveryField(t, metrics.watchBucket)
	wantEveryField(t, metrics.watchKeyed)
	wantEveryField(t, metrics.watchPool)
	wantEveryField(t, metrics.watchDispatcher)
}

func TestWaitsAreSortedByOutcome(t *testing.T) {
	m := newMetrics()
	onWait := m.onWait("pool", "p")
	for i, err := range []error{nil, sluice.ErrOverloaded, context.Canceled, context.DeadlineExceeded, sluice.ErrClosed} {
		onWait(time.Second<<i, err)
	}
	const sum = `sluice_pool_wait_duration_seconds_sum{name="p",outcome=`
	(&service{Handler: m.handler()}).wantMetrics(t, sum+`"granted"} 1`, sum+`"overloaded"} 2`, sum+`"abandoned"} 12`, sum+`"failed"} 16`)
}

// rate() sees nothing of the events with which a series begins.
func TestRefusalsAreCountedFromZero(t *testing.T) {
	open(t).wantMetrics(t, `http_requests_total{code="429"} 0`, `http_requests_total{code="503"} 0`)
}

func TestMetricsFollowPrometheusConventions(t *testing.T) {
	problems, err := promlint.New(open(t).get("/metrics").Body).Lint()
	if err != nil || len(problems) > 0 {
		t.Errorf("%v, %v", problems, err)
	}
}

func TestManualNamesRealMetrics(t *testing.T) {
	manual := string(must(os.ReadFile("../../docs/metrics.md")))
	names := regexp.MustCompile(`\b(sluice|http)_[a-z_]+\b`).FindAllString(manual, -1)
	if len(names) == 0 {
		t.Fatal("found nothing to check")
	}
	page := open(t).get("/metrics").Body.String()
	for _, name := range names {
		if !strings.Contains(page, "\n"+name) {
			t.Errorf("/metrics does not have %s", name)
		}
	}
}
