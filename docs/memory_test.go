package docs_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/semaphore"
)

type photo struct {
	name          string
	width, height int64
}

const budget = 256 << 20

var memory = semaphore.NewWeighted(budget)

func resizeAll(ctx context.Context, photos []photo, resize func(context.Context, photo) error) error {
	return dispatcher.ForEach(ctx, dispatcher.FromSlice(photos), 16, func(ctx context.Context, p photo) error {
		decoded := 4 * p.width * p.height
		return memory.Do(ctx, min(decoded, budget), func(ctx context.Context) error {
			return resize(ctx, p)
		})
	})
}

func Example_memoryBudget() {
	photos := []photo{{"panorama", 30_000, 5000}, {"poster", 8192, 6144}, {"scan", 8192, 4096}}
	err := resizeAll(context.Background(), photos, func(_ context.Context, p photo) error {
		fmt.Println(p.name, "runs with", memory.Stats().InUse>>20, "MiB held") // no two of these fit together
		return nil
	})
	if err != nil {
		fmt.Println(err)
	}
	// Unordered output:
	// panorama runs with 256 MiB held
	// poster runs with 192 MiB held
	// scan runs with 128 MiB held
}

func TestBudgetDecidesHowManyPhotosAreResizedAtOnce(t *testing.T) {
	for side, rounds := range map[int64]time.Duration{64: 1, 4096: 4, 10_000: 16} {
		synctest.Test(t, func(t *testing.T) {
			photos := make([]photo, 16)
			for i := range photos {
				photos[i] = photo{width: side, height: side}
			}
			start := time.Now()
			err := resizeAll(t.Context(), photos, func(context.Context, photo) error {
				time.Sleep(time.Second)
				return nil
			})
			if took := time.Since(start); err != nil || took != rounds*time.Second {
				t.Errorf("side %d: took %v with error %v, want %v", side, took, err, rounds*time.Second)
			}
		})
	}
}
