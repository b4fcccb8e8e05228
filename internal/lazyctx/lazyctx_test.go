package lazyctx_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/lazyctx"
	"github.com/sluice/sluice/internal/rapidtest"
)

func TestMain(m *testing.M) { rapidtest.Main(m) }

type key struct{}

func isDone(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return true
	default:
		return false
	}
}

func TestAnswersAsPackageContextDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			ticks := func(name string) time.Duration { return time.Duration(rapid.IntRange(0, 9).Draw(t, name)) }
			parent, stop := context.WithTimeout(context.WithValue(context.Background(), key{}, 7), ticks("parent"))
			defer stop()
			d := ticks("timeout")
			want, cancelWant := context.WithTimeout(parent, d)
			defer cancelWant()

			plain := lazyctx.WithTimeout(parent, d)
			got, cancelGot := context.Context(plain), plain.Cancel
			switch rapid.SampledFrom([]string{"timeout", "reusable", "cancel"}).Draw(t, "kind") {
			case "reusable":
				r := new(lazyctx.Reusable).Begin(parent, time.Now().Add(-5), d+5)
				got, cancelGot = r, func() { r.Value(key{}); r.End() }
			case "cancel":
				plain = lazyctx.WithCancel(lazyctx.WithCancel(parent))
				got, cancelGot = plain, plain.Cancel
				want, cancelWant = context.WithCancel(parent)
				defer cancelWant()
			}
			defer cancelGot()

			// Of two ends that nobody looked between, a lazy context may report either.
			end := func(cancel ...func()) func(*rapid.T) {
				return func(*rapid.T) {
					_ = got.Err()
					for _, f := range cancel {
						f()
					}
				}
			}
			same := func(t *rapid.T, got, want any) {
				if got != want {
					t.Fatalf("got %v, want %v", got, want)
				}
			}
			t.Repeat(map[string]func(*rapid.T){
				"":         func(*rapid.T) { synctest.Wait() },
				"sleep":    func(*rapid.T) { time.Sleep(time.Nanosecond) },
				"stop":     end(stop, func() { _ = got.Err() }),
				"cancel":   end(cancelGot, cancelWant),
				"Err":      func(t *rapid.T) { same(t, got.Err(), want.Err()) },
				"Cause":    func(t *rapid.T) { same(t, context.Cause(got), context.Cause(want)) },
				"Done":     func(t *rapid.T) { same(t, isDone(got), isDone(want)) },
				"Value":    func(t *rapid.T) { same(t, got.Value(key{}), 7) },
				"Deadline": func(t *rapid.T) { g, _ := got.Deadline(); w, _ := want.Deadline(); same(t, g.Sub(w), time.Duration(0)) },
			})
		})
	})
}

func TestTheFirstEndStandsThoughNobodyLooked(t *testing.T) {
	for _, parentFirst := range []bool{true, false} {
		parent, stop := context.WithCancelCause(t.Context())
		c, want := lazyctx.WithCancel(parent), context.Canceled
		if parentFirst {
			want = io.EOF
			stop(io.EOF)
		}
		c.Cancel()
		stop(io.EOF)
		if got := context.Cause(c); !errors.Is(got, want) {
			t.Errorf("parent first: %v: the cause is %v, want %v", parentFirst, got, want)
		}
	}
}

func TestACancelThatRacesDoneClosesIt(t *testing.T) {
	for range 20_000 {
		c := lazyctx.WithCancel(t.Context())
		var canceller sync.WaitGroup
		var ready atomic.Bool
		canceller.Go(func() { ready.Store(true); c.Cancel() })
		for range 10_000 { // so that the two calls meet
			if ready.Load() {
				break
			}
		}
		done := c.Done()
		canceller.Wait()
		if c.Done() != done || !isDone(c) || c.Err() == nil {
			t.Fatal("the cancel was lost")
		}
	}
}

func TestPrintsAsPackageContextDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		parent := context.Background()
		want, cancel := context.WithTimeout(parent, time.Hour)
		defer cancel()
		plain, reusable := lazyctx.WithTimeout(parent, time.Hour), new(lazyctx.Reusable).Begin(parent, time.Now(), time.Hour)
		defer plain.Cancel()
		defer reusable.End()
		for _, c := range []context.Context{plain, reusable} {
			if got := fmt.Sprint(c); got != fmt.Sprint(want) {
				t.Errorf("got %s, want %v", got, want)
			}
		}
	})
}

func TestCancelReachesADerivedContextAtOnce(t *testing.T) {
	c := lazyctx.WithTimeout(t.Context(), time.Hour)
	child, cancel := context.WithCancel(c)
	defer cancel()
	if c.Cancel(); !errors.Is(child.Err(), context.Canceled) {
		t.Fatal(child.Err())
	}
}

func TestReusableServesAgainOnlyIfItWasLeftAlone(t *testing.T) {
	var r *lazyctx.Reusable
	allocs := testing.AllocsPerRun(100, func() {
		r = r.Begin(context.Background(), time.Now(), time.Hour)
		if err := r.Err(); err != nil {
			t.Fatal(err)
		}
		r = r.End()
	})
	if allocs != 0 || !isDone(r) || !errors.Is(r.Err(), context.Canceled) {
		t.Fatalf("%v allocations, and between calls Err is %v", allocs, r.Err())
	}
	done := r.Begin(context.Background(), time.Now(), time.Hour).Done()
	if r.End() != nil {
		t.Fatal("a context that was waited on was offered again")
	}
	<-done
}

func TestKeepingAReusableTooLongIsNoDataRace(t *testing.T) {
	var wg sync.WaitGroup
	var r *lazyctx.Reusable
	for i := range 2000 {
		kept := r.Begin(context.Background(), time.Now(), time.Hour)
		wg.Go(func() {
			if err := kept.Err(); err != nil && !errors.Is(err, context.Canceled) {
				t.Error(err)
			}
			if i%2 == 0 {
				<-kept.Done()
			}
		})
		r = kept.End()
	}
	wg.Wait()
}
