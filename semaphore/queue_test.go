package semaphore

import (
	"context"
	"testing"
	"testing/synctest"
	"unsafe"

	"github.com/sluice/sluice/internal/cacheline"
)

// A call that took the lock would hang here.
func TestStatsAndPlainRefusalsTakeNoLock(t *testing.T) {
	for _, want := range []Stats{
		{Limit: 4, InUse: 4},
		{Limit: 4, InUse: 4, Waiting: 1},
		{Limit: 1 << 40, InUse: 1 << 40, Waiting: 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := NewWeighted(want.Limit)
			s.TryAcquire(want.InUse)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			for range want.Waiting {
				go func() { _ = s.Acquire(ctx, 1) }()
			}
			synctest.Wait()

			s.queue().Lock()
			defer s.queue().Unlock()
			if got, took := s.Stats(), s.TryAcquire(1); got != want || took {
				t.Errorf("got %+v and %v, want %+v and false", got, took, want)
			}
		})
	}
}

// The allocator starts a value of this size at the start of a line.
func TestAWeightedFillsOneCacheLine(t *testing.T) {
	if size := unsafe.Sizeof(Weighted{}); size != cacheline.Size {
		t.Errorf("%d bytes", size)
	}
}
