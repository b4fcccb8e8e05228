package docs_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

func status(err error) int {
	switch {
	case errors.Is(err, sluice.ErrOverloaded), errors.Is(err, sluice.ErrUnavailable), errors.Is(err, sluice.ErrClosed):
		return http.StatusServiceUnavailable
	case errors.Is(err, sluice.ErrTooLarge):
		return http.StatusRequestEntityTooLarge
	case errors.Is(err, context.DeadlineExceeded):
		return http.StatusGatewayTimeout
	default:
		return http.StatusInternalServerError
	}
}

func Example_refusals() {
	ctx := context.Background()
	gate := semaphore.NewWeighted(8, semaphore.WithMaxWait(0))
	gate.TryAcquire(8)
	for _, weight := range []int64{1, 9} {
		err := gate.Acquire(ctx, weight)
		fmt.Println(status(err), err)
	}
	// Output:
	// 503 semaphore: overloaded: no room (8 of 8 in use, 0 waiting)
	// 413 semaphore: too large: weight 9 is above the limit of 8
}

func TestAHopelessWaitIsOverloadAndNotATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		bucket := tokenbucket.New(tokenbucket.Per(1, time.Minute), 1)
		bucket.Allow()
		err := bucket.Wait(ctx)
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil || status(err) != http.StatusServiceUnavailable {
			t.Errorf("got %v, status %d", err, status(err))
		}

		err = dispatcher.ForEach(ctx, dispatcher.FromSlice([]int{1}), 1,
			func(context.Context, int) error { return nil }, dispatcher.WithPacer(bucket))
		if _, item := errors.AsType[*dispatcher.ItemError](err); item || !errors.Is(err, sluice.ErrOverloaded) || ctx.Err() != nil {
			t.Errorf("the stage ended with %v, want the refusal, before the deadline", err)
		}
	})
}

func TestAPoolsOverloadAlsoMatchesTheErrorOfNew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var failure error
		p, err := pool.New(pool.Hooks[int]{New: func(context.Context) (int, error) { return 0, failure }},
			pool.Config{MaxSize: 2, Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			t.Fatal(err)
		}
		defer p.Close(t.Context())
		err = p.Do(t.Context(), func(ctx context.Context, _ int) error {
			failure = errors.New("too many connections")
			_, err := p.Acquire(ctx)
			return err
		})
		if !errors.Is(err, sluice.ErrOverloaded) || !errors.Is(err, failure) {
			t.Errorf("got %v", err)
		}
	})
}
