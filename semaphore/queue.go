package semaphore

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// A queue is all the state that the word has no room for. Most semaphores never
// need one, so it is made on first use.
type queue struct {
	// Its lock guards the fields below. Take it with lock, which also stops
	// the fast path.
	waitq.Queue[int64]
	held    int64 // valid only between lock and unlock
	closed  bool
	drained chan struct{} // what Close waits on, while something is held
	epoch   time.Time     // of the queue's clock; set by the first waiter
	expiry  expiry
	ring    func()

	// Written under the lock, and read without it.
	limit, rejected atomic.Int64
	beyond          atomic.Int64  // the held weight that a partial word leaves out
	edits           atomic.Uint64 // odd while beyond and the word disagree

	word       *word
	maxWaiters int
	onWait     func(time.Duration, error)
}

func (s *Weighted) queue() *queue {
	if s.slow.Load() == nil {
		q := &queue{word: &s.word}
		q.limit.Store(s.firstLimit)
		s.slow.CompareAndSwap(nil, q)
	}
	return s.slow.Load()
}

func (s *Weighted) lock() *queue {
	q := s.queue()
	q.lock()
	return q
}

// lock takes the lock and stops the fast path, so that q.held is the whole truth.
func (q *queue) lock() {
	q.Lock()
	q.freezeLocked()
}

func (q *queue) unlock() {
	q.publishLocked()
	q.Unlock()
}

func (q *queue) freezeLocked() { q.held = q.beyond.Load() + int64(heldOf(q.word.freeze())) }

// publishLocked puts the state back in the word, and restarts the fast path if
// the word can speak for it.
func (q *queue) publishLocked() {
	limit := q.limit.Load()
	w := pack(limit, q.held)
	if q.Front() != nil || q.closed || q.held > limit {
		w |= frozen
	}
	if beyond := q.held - int64(heldOf(w)); beyond != q.beyond.Load() {
		q.edits.Add(1)
		q.beyond.Store(beyond)
		q.word.Store(w)
		q.edits.Add(1)
	} else if q.word.Load() != w { // a handover leaves it as it was
		q.word.Store(w)
	}
}

// inUse returns the weight held. It needs no lock, and writes nothing.
func (q *queue) inUse() int64 {
	for {
		edits := q.edits.Load()
		held := q.beyond.Load() + int64(heldOf(q.word.Load()))
		if edits%2 == 0 && q.edits.Load() == edits {
			return held
		}
		runtime.Gosched()
	}
}
