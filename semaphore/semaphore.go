package semaphore

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/cacheline"
)

// A Weighted admits work while the total weight held stays within a limit. Its
// methods are safe for concurrent use.
//
// A Weighted kept in a package-level variable works in one synctest bubble
// after another.
type Weighted struct {
	word       word
	slow       atomic.Pointer[queue]
	firstLimit int64                     // the limit for as long as slow is nil
	_          [cacheline.Size - 24]byte // keeps other values off the word's line
}

var _ sluice.Gate = (*Weighted)(nil)

// NewWeighted returns a semaphore with nothing held. A limit of 0 starts it
// paused; see [Weighted.SetLimit]. It panics if limit is negative.
func NewWeighted(limit int64, opts ...Option) *Weighted {
	mustNotBeNegative("limit", limit)
	s := &Weighted{firstLimit: limit}
	s.word.Store(pack(limit, 0))
	for _, opt := range opts {
		opt(s)
	}
	return s
}

// Acquire waits until a weight of n fits, and takes it. It panics if n is
// negative.
//
// If it fails it has taken nothing. The error is ctx.Err() if ctx ended before
// the grant, even when there was room. Otherwise it matches
// [sluice.ErrTooLarge] if n is above the limit, [sluice.ErrOverloaded] if an
// option bounded the wait, or [sluice.ErrClosed].
func (s *Weighted) Acquire(ctx context.Context, n int64) error {
	// The room is seen before the context is asked, so room that came only
	// after a cancel is never taken.
	if w := s.word.Load(); ctx.Err() == nil && s.word.acquire(w, n) {
		return nil
	}
	return s.acquireSlow(ctx, n)
}

// TryAcquire takes a weight of n if [Weighted.Acquire] would not have to wait
// for it, and reports whether it did. It panics if n is negative.
func (s *Weighted) TryAcquire(n int64) bool {
	w := s.word.Load()
	for ; hasFree(w, n); w = s.word.reload() {
		if s.word.acquire(w, n) {
			return true
		}
	}
	mustNotBeNegative("weight", n)
	// Most refusals are plain to see, and need not disturb the holders.
	if w&(frozen|partial) == 0 || n > 0 && s.queue().Len() > 0 {
		return false
	}
	q := s.lock()
	defer q.unlock()
	return q.takeLocked(n)
}

// Release gives back a weight of n, from any goroutine and in any portions. It
// panics, having changed nothing, if n is negative or more than is held.
func (s *Weighted) Release(n int64) {
	if !s.word.release(s.word.Load(), n) {
		s.releaseSlow(n)
	}
}

// Do runs fn while holding a weight of n, which it releases even if fn panics.
// It returns the error of [Weighted.Acquire] or of fn.
func (s *Weighted) Do(ctx context.Context, n int64, fn func(context.Context) error) error {
	if err := s.Acquire(ctx, n); err != nil {
		return err
	}
	defer s.Release(n)
	return fn(ctx)
}

// Enter is [Weighted.Acquire] in the form of a [sluice.Gate]. It returns ctx
// itself, and a function that releases n the first time it is called. That
// function is one small allocation, which Acquire and [Weighted.Do] avoid.
func (s *Weighted) Enter(ctx context.Context, n int64) (context.Context, func(error), error) {
	if err := s.Acquire(ctx, n); err != nil {
		return nil, nil, err
	}
	ticket := tickets.Get().(*atomic.Uint64)
	serial := ticket.Load()
	return ctx, func(error) {
		if ticket.CompareAndSwap(serial, serial+1) {
			tickets.Put(ticket)
			s.Release(n)
		}
	}, nil
}

// tickets spares Enter a second allocation, for an "already left" flag. A
// ticket's number only grows, so an old leave cannot match a later use of it.
var tickets = sync.Pool{New: func() any { return new(atomic.Uint64) }}

// SetLimit changes the limit, for those already waiting too. It panics if limit
// is negative.
//
// A lower limit takes nothing from those who hold weight, so more than the
// limit may be held for a while. Waiters heavier than the new limit fail with
// [sluice.ErrTooLarge].
//
// A limit of 0 is a pause. A weight of 0 passes. Other callers wait, within the
// bounds that the options set, and their weights are judged when the pause ends.
func (s *Weighted) SetLimit(limit int64) {
	mustNotBeNegative("limit", limit)
	q := s.lock()
	defer q.unlock()
	if old := q.limit.Swap(limit); old == 0 || limit < old {
		q.judgeLocked()
	}
	q.serveLocked(q.now())
}

// Close fails all waiters and later callers with [sluice.ErrClosed], then waits
// until nothing is held. The semaphore closes whatever the state of ctx. If ctx
// ends while weight is still held, Close says how much, in an error that
// matches ctx.Err(). It may be called again, to wait some more.
func (s *Weighted) Close(ctx context.Context) error {
	q := s.lock()
	q.closed = true
	q.judgeLocked()
	if q.held == 0 {
		q.unlock()
		return nil
	}
	if q.drained == nil {
		q.drained = make(chan struct{})
	}
	drained := q.drained
	q.unlock()

	select {
	case <-drained:
	case <-ctx.Done():
		if held := q.inUse(); held > 0 {
			return fmt.Errorf("semaphore: closed with a weight of %d still held: %w", held, ctx.Err())
		}
	}
	return nil
}

// Stats describes a [Weighted]. While it is in use, the fields may come from
// slightly different moments.
type Stats struct {
	Limit    int64
	InUse    int64         // the weight held; may exceed a Limit that was lowered
	Waiting  int64         // callers in the queue
	Rejected int64         // calls that failed with [sluice.ErrOverloaded]
	WaitTime time.Duration // the total of all waits that have ended, in any way
}

// Stats returns the present figures. It is cheap enough to call on every request.
func (s *Weighted) Stats() Stats {
	// The word comes first: if there is no queue even afterwards, the word
	// held the whole truth.
	w, q := s.word.Load(), s.slow.Load()
	if q == nil {
		return Stats{Limit: s.firstLimit, InUse: int64(heldOf(w))}
	}
	return Stats{
		InUse:    q.inUse(),
		Limit:    q.limit.Load(),
		Waiting:  int64(q.Len()),
		Rejected: q.rejected.Load(),
		WaitTime: q.WaitTime(),
	}
}
