package docs_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

func notifyAll(ctx context.Context, p sluice.Pacer, users []int) error {
	return dispatcher.ForEach(ctx, dispatcher.FromSlice(users), 4,
		func(context.Context, int) error { return nil }, dispatcher.WithPacer(p))
}

func TestNotifyKeepsToItsQuota(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := tokenbucket.New(tokenbucket.Per(1, time.Minute), 1)
		start := time.Now()
		if err := notifyAll(t.Context(), bucket, make([]int, 61)); err != nil {
			t.Fatal(err)
		}
		if took := time.Since(start); took != time.Hour {
			t.Errorf("took %v, want an hour", took)
		}
	})
}

func TestCallersQueueAtAFullGate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := semaphore.NewWeighted(2)
		finish := make(chan struct{})
		defer close(finish)
		for range 5 {
			go func() {
				_ = gate.Do(t.Context(), 1, func(context.Context) error { <-finish; return nil })
			}()
		}
		synctest.Wait()
		if s := gate.Stats(); s.InUse != 2 || s.Waiting != 3 {
			t.Errorf("%d in use and %d waiting, want 2 and 3", s.InUse, s.Waiting)
		}
	})
}

type brokenPacer struct{ err error }

func (p brokenPacer) WaitN(context.Context, int) error { return p.err }

func TestNotifyReportsAnOutage(t *testing.T) {
	err := notifyAll(t.Context(), brokenPacer{sluice.ErrUnavailable}, []int{1, 2, 3})
	if !errors.Is(err, sluice.ErrUnavailable) {
		t.Errorf("got %v", err)
	}
}
