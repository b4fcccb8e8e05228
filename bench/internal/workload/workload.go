// Package workload holds the work that the benchmarks time, so that bench and
// bench/peers put every implementation through the same loops under the same
// names.
//
// A benchmark's name is its family, then its parameters as key=value, and last
// impl=NAME, where ours is impl=sluice. So benchstat -col /impl compares them.
package workload

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"
)

// Parallel shares b.N operations among exactly the given number of goroutines,
// which RunParallel cannot do, and times them from a common start. Each calls
// loop once, with its own index and its share.
func Parallel(b *testing.B, goroutines int, loop func(g, n int)) {
	b.Helper()
	b.ReportAllocs()
	start := make(chan struct{})
	var wg sync.WaitGroup
	for g := range goroutines {
		wg.Go(func() {
			<-start
			loop(g, (b.N+g)/goroutines)
		})
	}
	b.ResetTimer()
	close(start)
	wg.Wait()
	b.StopTimer()
}

// Percentiles sorts times and reports the given percentiles of them.
func Percentiles(b *testing.B, times []time.Duration, percentiles ...float64) {
	if len(times) == 0 {
		return
	}
	slices.Sort(times)
	for _, p := range percentiles {
		b.ReportMetric(float64(times[int(float64(len(times))*p/100)]), fmt.Sprintf("p%v-ns", p))
	}
}

// UnderLoad times call while other goroutines repeat load, which must fail once
// its context has ended.
func UnderLoad(b *testing.B, others int, load func(context.Context) error, call func()) {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	for range others {
		wg.Go(func() {
			for err := ctx.Err(); err == nil; {
				err = load(ctx)
			}
		})
	}
	b.ReportAllocs()
	for b.Loop() {
		call()
	}
}
