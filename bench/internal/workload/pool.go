package workload

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"
)

// A PoolCase describes a pool of do-nothing resources, and its callers.
type PoolCase struct {
	Size, Goroutines int
	CheckEvery       bool // check each loan, where the pool can; otherwise skip recent ones
	Yield            bool // let others run while holding a resource
}

// A Loan borrows a resource, calls hold if that is not nil, and gives it back.
type Loan func(ctx context.Context, hold func()) error

// PoolLoans are the cases in which nobody waits.
var PoolLoans = []PoolCase{
	{Size: 8, Goroutines: 1},
	{Size: 8, Goroutines: 2},
	{Size: 8, Goroutines: 1, CheckEvery: true},
	{Size: 8, Goroutines: 2, CheckEvery: true},
	{Size: 1000, Goroutines: 1},
	{Size: 1000, Goroutines: 64, Yield: true},
}

// PoolQueues are the cases in which nearly every caller waits.
var PoolQueues = []PoolCase{
	{Size: 4, Goroutines: 64, Yield: true},
	{Size: 4, Goroutines: 64, Yield: true, CheckEvery: true},
	{Size: 4, Goroutines: 640, Yield: true},
}

// Pool times the loans of a full pool, which open makes, in each case.
func Pool(b *testing.B, impl string, cases []PoolCase, open func(*testing.B, PoolCase) Loan) {
	for _, c := range cases {
		check := "skipped"
		if c.CheckEvery {
			check = "every"
		}
		b.Run(fmt.Sprintf("size=%d/goroutines=%d/check=%s/impl=%s", c.Size, c.Goroutines, check, impl), func(b *testing.B) {
			loan := open(b, c)
			var hold func()
			if c.Yield {
				hold = runtime.Gosched
			}
			fillPool(b, loan, c.Size)
			Parallel(b, c.Goroutines, func(_, n int) {
				ctx, cancel := context.WithCancel(context.Background())
				defer cancel()
				for range n {
					if err := loan(ctx, hold); err != nil {
						b.Error(err)
						return
					}
				}
			})
		})
	}
}

// fillPool holds n resources at once, so that none is made while the clock runs.
func fillPool(b *testing.B, loan Loan, n int) {
	if n == 0 {
		return
	}
	if err := loan(b.Context(), func() { fillPool(b, loan, n-1) }); err != nil {
		b.Fatal(err)
	}
}

// PoolWait reports how long callers wait for a pool that is far too small for
// them. Its tail shows the order in which the pool serves its queue.
func PoolWait(b *testing.B, impl string, open func(*testing.B, PoolCase) Loan) {
	c := PoolCase{Size: 8, Goroutines: 128}
	b.Run(fmt.Sprintf("size=%d/goroutines=%d/impl=%s", c.Size, c.Goroutines, impl), func(b *testing.B) {
		loan := open(b, c)
		fillPool(b, loan, c.Size)
		waits := make([][]time.Duration, c.Goroutines)
		Parallel(b, c.Goroutines, func(g, n int) {
			for range n {
				asked := time.Now()
				if err := loan(b.Context(), func() {
					waits[g] = append(waits[g], time.Since(asked))
					time.Sleep(time.Millisecond)
				}); err != nil {
					b.Error(err)
					return
				}
			}
		})
		b.ReportMetric(0, "ns/op")
		Percentiles(b, slices.Concat(waits...), 50, 90, 99, 99.9)
	})
}

// PoolStats times a pool's statistics, at rest and while callers queue.
func PoolStats(b *testing.B, impl string, open func(*testing.B, PoolCase) (loan Loan, stats func())) {
	for _, others := range []int{0, 64} {
		b.Run(fmt.Sprintf("others=%d/impl=%s", others, impl), func(b *testing.B) {
			loan, stats := open(b, PoolCase{Size: 4})
			UnderLoad(b, others, func(ctx context.Context) error { return loan(ctx, runtime.Gosched) }, stats)
		})
	}
}
