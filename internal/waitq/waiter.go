package waitq

import (
	"context"
	"time"
)

// A Waiter is one caller's place in a [Queue].
type Waiter[T any] struct {
	Value T             // what the caller asks for, or what the owner hands it
	Since time.Duration // when it joined

	done <-chan struct{}
	wake chan struct{} // has room for the one wake-up, so Unlock never blocks
	home *spares[T]

	// Guarded by the queue's lock.
	prev, next *Waiter[T] // the front's prev is stale: clearing it would fetch another cache line
	queued     bool

	// Set when the waiter is settled, and read by the caller once woken.
	gaveUp bool
	waited time.Duration
	err    error
}

// GaveUp reports whether the caller's context has ended.
func (w *Waiter[T]) GaveUp() bool { return Ended(w.done) }

// Ended reports whether done, such as a context's, is closed. Unlike the
// context's Err, it runs no code of the user's, so it may be asked under a lock.
func Ended(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// Wait blocks, without the lock, until w is settled. It returns w's value, how
// long it waited, and nil, the error it was failed with or ctx.Err(). After
// that w is no longer the caller's.
//
// If ctx ends while w is queued, Wait calls leaveLocked under the lock. That
// must Fail w, with any error, and let those behind it move up.
func (q *Queue[T]) Wait(ctx context.Context, w *Waiter[T], leaveLocked func(*Waiter[T])) (T, time.Duration, error) {
	if w.done == nil {
		<-w.wake // much cheaper than a select
	} else {
		select {
		case <-w.wake:
		case <-w.done:
			q.Lock()
			if w.queued {
				leaveLocked(w)
			}
			q.Unlock()
			<-w.wake
		}
	}
	value, waited, err := w.Value, w.waited, w.err
	if w.gaveUp {
		err = ctx.Err()
	}
	w.home.put(w)
	return value, waited, err
}

// Report tells the user's onWait, if there is one, how a wait ended. Should
// onWait panic or call Goexit after a grant, the caller will never learn what
// it holds, so Report calls giveBack.
func Report(onWait func(time.Duration, error), waited time.Duration, err error, giveBack func()) {
	if onWait == nil {
		return
	}
	stranded := err == nil
	defer func() {
		if stranded {
			giveBack()
		}
	}()
	onWait(waited, err)
	stranded = false
}
