package workload

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
)

// CancelWaiter times joining a short or a long queue and being cancelled out of
// it. open returns a call that blocks until its context ends, and one that
// counts the callers so blocked.
func CancelWaiter(b *testing.B, impl string, open func() (wait func(context.Context) error, waiting func() int64)) {
	for _, waiters := range []int64{10, 100_000} {
		b.Run(fmt.Sprintf("waiters=%d/impl=%s", waiters, impl), func(b *testing.B) {
			wait, waiting := open()
			awaitQueue := func(n int64) {
				for waiting() < n {
					runtime.Gosched()
				}
			}
			var crowd sync.WaitGroup
			defer crowd.Wait()
			crowdCtx, disperse := context.WithCancel(b.Context())
			defer disperse()
			for range waiters {
				crowd.Go(func() { _ = wait(crowdCtx) })
			}
			awaitQueue(waiters)
			runtime.GC()

			done := make(chan error)
			b.ReportAllocs()
			for b.Loop() {
				ctx, cancel := context.WithCancel(context.Background())
				go func() { done <- wait(ctx) }()
				awaitQueue(waiters + 1)
				cancel()
				if <-done == nil {
					b.Fatal("a cancelled wait succeeded")
				}
			}
		})
	}
}
