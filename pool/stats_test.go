package pool

import (
	"context"
	"testing"
	"testing/synctest"
)

// A call that took the lock would hang here.
func TestStatsAndAnEmptyTryAcquireTakeNoLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, err := New(Hooks[int]{New: func(context.Context) (int, error) { return 0, nil }}, Config{MaxSize: 1})
		if err != nil {
			t.Fatal(err)
		}
		defer p.Close(t.Context())
		lease, err := p.Acquire(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		defer lease.Release()
		synctest.Wait()

		p.q.Lock()
		defer p.q.Unlock()
		if _, lent := p.TryAcquire(t.Context()); lent || p.Stats().InUse != 1 {
			t.Errorf("lent: %v; %+v", lent, p.Stats())
		}
	})
}
