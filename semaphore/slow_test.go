package semaphore

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
)

// These tests play callers who are held up between the clock and the lock.

// joinLate queues a caller whose reading is so old, and returns its outcome.
func joinLate(t *testing.T, s *Weighted, age time.Duration) <-chan error {
	q := s.lock()
	w := q.joinLocked(t.Context().Done(), 1, q.now()-age)
	q.unlock()
	outcome := make(chan error, 1)
	go func() {
		_, _, err := q.Wait(t.Context(), w, q.leaveLocked)
		outcome <- err
	}()
	return outcome
}

func TestAnOldReadingDoesNotOverflowTheLongestBounds(t *testing.T) {
	for _, bound := range []Option{WithMaxWait(forever), WithShedding(forever, forever), WithShedding(1, forever)} {
		for _, age := range []time.Duration{0, 2 * time.Second} {
			synctest.Test(t, func(t *testing.T) {
				s := NewWeighted(1, bound)
				s.TryAcquire(1)
				outcome := joinLate(t, s, age)
				q := s.lock()
				q.held--
				q.serveLocked(q.now() - time.Second)
				q.unlock()
				if err := <-outcome; err != nil {
					t.Error(err)
				}
			})
		}
	}
}

// A waiter who seemed to have joined before the one ahead could be shed, and so
// bring every expiry forward, while the alarm was still an interval away.
func TestAnOldReadingDoesNotOutrunTheAlarm(t *testing.T) {
	const target, interval = time.Second, time.Minute
	synctest.Test(t, func(t *testing.T) {
		s := NewWeighted(1, WithShedding(target, interval))
		s.TryAcquire(1)
		if err := <-joinLate(t, s, 0); !errors.Is(err, sluice.ErrOverloaded) {
			t.Fatal(err)
		}
		time.Sleep(interval - target) // the first moment to join and outlast that shedding
		joinLate(t, s, 0)
		joinLate(t, s, time.Nanosecond)
		time.Sleep(target)
		last := joinLate(t, s, 0)
		s.Release(1)
		time.Sleep(2 * target)
		synctest.Wait()
		if shed := s.Stats().Rejected > 1; shed && len(last) == 0 {
			t.Error("a caller outstayed the target during a shedding")
		}
	})
}
