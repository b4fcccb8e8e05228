package docs_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"
	xsemaphore "golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

func withErrgroup(ctx context.Context, ids []int, update func(context.Context, int) error) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(8)
	for _, id := range ids {
		g.Go(func() error { return update(ctx, id) })
	}
	return g.Wait()
}

func withDispatcher(ctx context.Context, ids []int, update func(context.Context, int) error) error {
	return dispatcher.ForEach(ctx, dispatcher.FromSlice(ids), 8, update)
}

// differ runs a scene on a peer and on sluice, each in a bubble, and checks what
// it sees against the two columns of migrating.md.
func differ[T any](t *testing.T, name string, peer, ours func() T, wantPeer, wantOurs string, scene func(context.Context, T) any) {
	for _, side := range []struct {
		make func() T
		want string
	}{{peer, wantPeer}, {ours, wantOurs}} {
		synctest.Test(t, func(t *testing.T) {
			if got := fmt.Sprint(scene(t.Context(), side.make())); got != side.want {
				t.Errorf("%s: got %q, want %q", name, got, side.want)
			}
		})
	}
}

func after(ctx context.Context, d time.Duration) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(d, cancel)
	return ctx
}

func timed(f func() error) string {
	start := time.Now()
	err := f()
	return fmt.Sprintf("%v, failed: %v", time.Since(start), err != nil)
}

func panics(f func()) (did bool) {
	defer func() { did = recover() != nil }()
	f()
	return false
}

func TestDifferencesFromXSync(t *testing.T) {
	type gate interface {
		Acquire(context.Context, int64) error
		TryAcquire(int64) bool
		Release(int64)
	}
	peer := func() gate { return xsemaphore.NewWeighted(1) }
	ours := func() gate { return semaphore.NewWeighted(1) }

	differ(t, "above the limit", peer, ours, "1s, failed: true", "0s, failed: true", func(ctx context.Context, g gate) any {
		return timed(func() error { return g.Acquire(after(ctx, time.Second), 2) })
	})
	differ(t, "limit raised by a bad release", peer, ours, "true", "false", func(_ context.Context, g gate) any {
		return panics(func() { g.Release(1) }) && g.TryAcquire(2)
	})
	differ(t, "weight 0", peer, ours, "1m0s, failed: true", "1s, failed: false", func(ctx context.Context, g gate) any {
		g.TryAcquire(1)
		go func() { _ = g.Acquire(after(ctx, time.Second), 1) }()
		synctest.Wait()
		return timed(func() error { return g.Acquire(after(ctx, time.Minute), 0) })
	})
}

type limiter struct{ *rate.Limiter }

func (l limiter) SetRate(r rate.Limit, _ int) { l.SetLimit(r) }

func TestDifferencesFromXTime(t *testing.T) {
	type bucket interface {
		Allow() bool
		WaitN(context.Context, int) error
		SetRate(rate.Limit, int)
	}
	emptied := func(b bucket) bucket { b.Allow(); return b }
	peer := func() bucket { return emptied(limiter{rate.NewLimiter(1, 1)}) }
	ours := func() bucket { return emptied(tokenbucket.New(1, 1)) }

	differ(t, "one ahead gives up", peer, ours, "2s, failed: false", "1s, failed: false", func(ctx context.Context, b bucket) any {
		go func() { _ = b.WaitN(after(ctx, time.Millisecond), 1) }()
		synctest.Wait()
		return timed(func() error { return b.WaitN(ctx, 1) })
	})
	differ(t, "new rate", peer, ours, "1s, failed: false", "500ms, failed: false", func(ctx context.Context, b bucket) any {
		time.AfterFunc(500*time.Millisecond, func() { b.SetRate(rate.Inf, 1) })
		return timed(func() error { return b.WaitN(ctx, 1) })
	})
	differ(t, "past the deadline", peer, ours, "false", "true", func(ctx context.Context, b bucket) any {
		ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		return errors.Is(b.WaitN(ctx, 1), context.DeadlineExceeded)
	})
	differ(t, "rate 0", peer, ours, "0s, failed: true", "1s, failed: true", func(ctx context.Context, b bucket) any {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		b.SetRate(0, 1)
		return timed(func() error { return b.WaitN(ctx, 1) })
	})
	differ(t, "negative count", peer, ours, "[false true]", "[true false]", func(ctx context.Context, b bucket) any {
		return []bool{panics(func() { _ = b.WaitN(ctx, -1) }), b.Allow()}
	})
}

func TestDifferencesFromErrgroup(t *testing.T) {
	type run = func(context.Context, []int, func(context.Context, int) error) error
	peer := func() run { return withErrgroup }
	ours := func() run { return withDispatcher }
	boom := errors.New("boom")

	differ(t, "error", peer, ours, "boom", "dispatcher: item 0: boom", func(ctx context.Context, run run) any {
		return run(ctx, []int{0}, func(context.Context, int) error { return boom })
	})
	differ(t, "tasks started", peer, ours, "20", "8", func(ctx context.Context, run run) any {
		started := make(chan struct{}, 20)
		_ = run(ctx, make([]int, 20), func(context.Context, int) error {
			started <- struct{}{}
			time.Sleep(time.Second)
			return boom
		})
		return len(started)
	})
	differ(t, "cause", peer, ours, "boom", "context canceled", func(ctx context.Context, run run) (cause any) {
		_ = run(ctx, []int{0, 1}, func(ctx context.Context, id int) error {
			if id == 0 {
				time.Sleep(time.Second)
				return boom
			}
			<-ctx.Done()
			cause = context.Cause(ctx)
			return nil
		})
		return cause
	})
	differ(t, "cancel", peer, ours, "<nil>", "context canceled", func(ctx context.Context, run run) any {
		return run(after(ctx, time.Second), []int{0}, func(ctx context.Context, _ int) error { <-ctx.Done(); return nil })
	})
	differ(t, "Goexit fails", peer, ours, "false", "true", func(ctx context.Context, run run) any {
		return run(ctx, []int{0}, func(context.Context, int) error { runtime.Goexit(); return nil }) != nil
	})
}

func TestTheLargestLimitMeansNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := timed(func() error {
			return dispatcher.ForEach(t.Context(), dispatcher.FromSlice(make([]int, 1000)), math.MaxInt,
				func(context.Context, int) error { time.Sleep(time.Second); return nil })
		})
		if got != "1s, failed: false" {
			t.Error(got)
		}
	})
}
