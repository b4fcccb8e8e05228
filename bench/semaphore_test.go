package bench

import (
	"context"
	"fmt"
	"runtime"
	"testing"

	xsync "golang.org/x/sync/semaphore"

	"github.com/sluice/sluice/bench/internal/workload"
	"github.com/sluice/sluice/semaphore"
)

type gate interface {
	Acquire(context.Context, int64) error
	TryAcquire(int64) bool
	Release(int64)
}

// chanGate is the hand-written semaphore. Its weights are all 1.
type chanGate chan struct{}

func (c chanGate) Acquire(ctx context.Context, _ int64) error {
	select {
	case c <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c chanGate) TryAcquire(int64) bool {
	select {
	case c <- struct{}{}:
		return true
	default:
		return false
	}
}

func (c chanGate) Release(int64) { <-c }

// eachGate runs f on each implementation, with the given limit.
func eachGate(b *testing.B, name string, limit int64, f func(*testing.B, gate)) {
	b.Run(name+"/impl=sluice", func(b *testing.B) { f(b, semaphore.NewWeighted(limit)) })
	b.Run(name+"/impl=xsync", func(b *testing.B) { f(b, xsync.NewWeighted(limit)) })
	b.Run(name+"/impl=chan", func(b *testing.B) { f(b, make(chanGate, limit)) })
}

// cycle has goroutines acquire and release. Each has a cancellable context of
// its own, as each request has.
func cycle(b *testing.B, g gate, goroutines int, weight int64, yield bool) {
	workload.Parallel(b, goroutines, func(_, n int) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		for range n {
			if err := g.Acquire(ctx, weight); err != nil {
				b.Error(err)
				return
			}
			if yield {
				runtime.Gosched()
			}
			g.Release(weight)
		}
	})
}

func BenchmarkSemaphoreAcquire(b *testing.B) {
	for _, goroutines := range []int{1, 2, 64} {
		eachGate(b, fmt.Sprintf("goroutines=%d", goroutines), 1000, func(b *testing.B, g gate) {
			cycle(b, g, goroutines, 1, false)
		})
	}
}

func BenchmarkSemaphoreQueue(b *testing.B) {
	for _, goroutines := range []int{64, 640} {
		eachGate(b, fmt.Sprintf("goroutines=%d/limit=4", goroutines), 4, func(b *testing.B, g gate) {
			cycle(b, g, goroutines, 1, true)
		})
	}
}
