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
	// The Queue's lock guards these. Take it with lock, which also stops the
	// fast path.
	held int64 // valid only between lock and unlock; shares the lock's cache line
	waitq.Queue[int64]
	drained chan struct{} // what Close waits on, while something is held
	expiry  expiry
	ring    func()
	closed  bool

	// Written under the lock, and read without it.
	edits           atomic.Uint32 // odd while beyond and the word disagree
	beyond          atomic.Int64  // the held weight that a partial word leaves out
	limit, rejected atomic.Int64

	word       *word
	epoch      time.Time
	maxWaiters int
	onWait     func(time.Duration, error)
}

func (s *Weighted) queue() *queue {
	if s.slow.Load() == nil {
		q := &queue{word: &s.word, epoch: time.Now()}
		q.limit.Store(s.firstLimit)
		s.slow.CompareAndSwap(nil, q)
	}
	return s.slow.Load()
}

// now reads the queue's clock. It needs no lock.
func (q *queue) now() time.Duration { return time.Since(q.epoch) }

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
