package sim

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const never time.Duration = math.MaxInt64

// A world is one run. Its loop makes one thing happen at a time, an arrival or
// the end of a job, and only when every other goroutine is blocked. That keeps
// the scheduler out of the results.
type world struct {
	epoch   time.Time
	calls   []Call
	records []record
	callers atomic.Int64  // goroutines that the loop must outlast
	changed chan struct{} // wakes the loop when its next event may have moved

	mu   sync.Mutex
	down downstream
}

// inBubble runs f in virtual time. synctest asks for a *testing.T, which a
// benchmark does not have; since f never reports to it, a blank one serves.
func inBubble(f func()) {
	synctest.Test(new(testing.T), func(*testing.T) { f() })
}

func newWorld(calls []Call, capacity int) *world {
	return &world{
		epoch:   time.Now(),
		calls:   calls,
		records: make([]record, len(calls)),
		changed: make(chan struct{}, 1),
		down:    downstream{capacity: capacity},
	}
}

func (w *world) now() time.Duration { return time.Since(w.epoch) }

func (w *world) wake() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *world) spawn(caller func()) {
	w.callers.Add(1)
	go func() {
		caller()
		if w.callers.Add(-1) == 0 {
			w.wake()
		}
	}()
}

// work runs call i on the downstream, which drops it if ctx ends first.
func (w *world) work(ctx context.Context, i int) error {
	r := &w.records[i]
	w.mu.Lock()
	r.started, r.admitted = w.now(), true
	j := w.down.add(r.started, i, w.calls[i].Work)
	w.mu.Unlock()
	w.wake()

	select {
	case <-j.done:
		return nil
	case <-ctx.Done():
		w.drop(j)
		w.wake()
		return ctx.Err()
	}
}

func (w *world) drop(j *job) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.down.remove(w.now(), j)
}

// loop spawns a caller for each arrival at its time, and ends the downstream's
// jobs at theirs, until no caller is left.
func (w *world) loop(arrivals []Call, caller func(i int)) {
	for arrived := 0; ; {
		synctest.Wait()
		w.mu.Lock()
		j, at := w.down.next()
		w.mu.Unlock()
		if arrived < len(arrivals) && arrivals[arrived].At < at {
			j, at = nil, arrivals[arrived].At
		}

		switch now := w.now(); {
		case at == never && w.callers.Load() == 0:
			return
		case at == never:
			<-w.changed
		case at > now:
			// A new timer each time: resetting one makes the runtime rebuild
			// its heap, which holds a deadline for every caller.
			select {
			case <-time.After(at - now):
			case <-w.changed:
			}
		case j != nil:
			w.drop(j)
			close(j.done)
		default:
			i := arrived
			arrived++
			w.spawn(func() { caller(i) })
		}
	}
}
