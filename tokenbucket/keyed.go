package tokenbucket

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/cacheline"
	"github.com/sluice/sluice/internal/waitq"
)

// A Keyed is a [Bucket] for each key, such as a user or an address. Make one with
// [NewKeyed] or [NewKeyedFunc]. Its methods are safe for concurrent use, and each
// does for one key what the Bucket method of the same name does.
//
// A key is forgotten only when its bucket is full again, which is how a new one
// starts, so forgetting resets nobody's limit. That happens some seconds later,
// or as soon as its place is needed. There is nothing to close.
//
// While as many keys as [WithMaxKeys] allows are short of full, a new key is
// refused, even if it asks for no tokens, unless its rate is [rate.Inf]. TryTake
// gives a finite RetryAfter, the earliest that a place may come free, and WaitN
// gives that with [sluice.ErrOverloaded].
//
// Charge and PauseFor still take effect then, since a key may be forgotten while
// the work that it must pay for is running. They are dropped only for a new key
// when twice the cap is held. [KeyedStats] counts both kinds of refusal.
type Keyed[K comparable] struct {
	shards *[shardCount]shard[K]
	seed   maphash.Seed
	epoch  time.Time
	fixed  *terms                    // for every key, or else
	limit  func(K) (rate.Limit, int) // for each
	config

	_       [cacheline.Size]byte // keeps what is written off the cache lines of what is read
	sweeper sweeper
	turn    atomic.Uint32 // the shard that makeRoom tries first

	keys, keysRefused, waiting, rejected, waitTime atomic.Int64
}

// KeyedStats describes a [Keyed], over all its keys.
type KeyedStats struct {
	Keys        int64         // held now, including full ones not yet forgotten
	KeysRefused int64         // calls whose key was new and found no place
	Waiting     int64         // callers in the queues
	Rejected    int64         // waits that failed with [sluice.ErrOverloaded]
	WaitTime    time.Duration // the total of the finished waits
}

// NewKeyed returns a Keyed in which each key earns r tokens a second and holds up
// to burst. It panics if r is negative or NaN, or if burst is negative.
func NewKeyed[K comparable](r rate.Limit, burst int, opts ...Option) *Keyed[K] {
	k := newKeyed[K](opts)
	k.fixed = &terms{plan: newPlan(r, burst)}
	return k
}

// NewKeyedFunc returns a Keyed that gets each key's rate and burst from limit.
//
// It asks when it meets a key that it does not hold, and again at most once a
// second while the key is used or waited on. A changed answer acts as
// [Bucket.SetRate] does, except that a full bucket stays full.
//
// limit runs outside any lock, on several goroutines at once, and holds up the
// call that asks. If it panics, or gives values that [New] would panic on, that
// call panics. When a key's callers are all waiting a timer asks for them, and a
// panic there fails their waits.
func NewKeyedFunc[K comparable](limit func(K) (rate.Limit, int), opts ...Option) *Keyed[K] {
	if limit == nil {
		panic("tokenbucket: nil limit function")
	}
	k := newKeyed[K](opts)
	k.limit = limit
	return k
}

func newKeyed[K comparable](opts []Option) *Keyed[K] {
	k := &Keyed[K]{shards: new([shardCount]shard[K]), seed: maphash.MakeSeed(), epoch: time.Now()}
	k.apply(opts)
	k.maxKeys = cmp.Or(k.maxKeys, defaultMaxKeys)
	k.sweeper.at.Store(int64(forever))
	for i := range k.shards {
		k.shards[i].due.Store(int64(forever))
	}
	return k
}

// Allow takes one of key's tokens if it can do so at once, and reports whether it
// did.
func (k *Keyed[K]) Allow(key K) bool {
	if v := k.takeIfKnown(key, 1); v != undecided {
		return v == granted
	}
	return k.TryTake(key, 1).OK
}

// TryTake takes n of key's tokens if it can do so at once, and otherwise none.
func (k *Keyed[K]) TryTake(key K, n int) (d Decision) {
	mustNotBeNegative("token count", n)
	if retry := k.update(key, toTake, func(a *account, now time.Duration) { d = a.tryTake(now, n) }); retry > 0 {
		return Decision{RetryAfter: retry}
	}
	return d
}

// Wait is WaitN(ctx, key, 1).
func (k *Keyed[K]) Wait(ctx context.Context, key K) error { return k.WaitN(ctx, key, 1) }

// WaitN waits until it can take n of key's tokens. Each key has its own queue.
// The errors are those of [Bucket.WaitN].
func (k *Keyed[K]) WaitN(ctx context.Context, key K, n int) error {
	mustNotBeNegative("token count", n)
	if err := ctx.Err(); err != nil {
		return err
	}
	if k.takeIfKnown(key, n) == granted {
		return nil
	}
	var (
		r     = newRequest(ctx, n)
		b     *Bucket
		w     *waitq.Waiter[int]
		err   error
		ended bool
	)
	retry := k.update(key, toTake, func(a *account, now time.Duration) {
		if waitq.Ended(r.done) { // as it may have while limit ran
			ended = true
		} else if w, err = a.join(now, r, k.epoch, k.maxWaiters); w != nil {
			b = a.bucket
			k.waiting.Add(1)
			k.keepAskingLocked(key, a, now)
		}
	})
	switch {
	case ended:
		return ctx.Err()
	case w != nil:
		return k.wait(ctx, key, n, b, w)
	case retry > 0:
		err = (&overloadError{why: keysFull, delay: retry, count: int(k.keys.Load())}).withDelay()
	}
	if errors.Is(err, sluice.ErrOverloaded) {
		k.rejected.Add(1)
	}
	return err
}

func (k *Keyed[K]) wait(ctx context.Context, key K, n int, b *Bucket, w *waitq.Waiter[int]) error {
	_, waited, err := b.q.Wait(ctx, w, b.leaveLocked)
	k.waiting.Add(-1)
	for {
		total := k.waitTime.Load()
		if k.waitTime.CompareAndSwap(total, int64(waitq.Later(time.Duration(total), waited))) {
			break
		}
	}
	waitq.Report(k.onWait, waited, err, func() { k.Refund(key, n) })
	return err
}

// Charge takes n of key's tokens whether or not they are there.
func (k *Keyed[K]) Charge(key K, n int) {
	mustNotBeNegative("token count", n)
	k.update(key, toOwe, func(a *account, _ time.Duration) { a.charge(n) })
}

// Refund gives back n of key's tokens, up to its burst.
func (k *Keyed[K]) Refund(key K, n int) {
	mustNotBeNegative("token count", n)
	s, hash := k.locate(key)
	if i, now := k.lock(s, hash, key); i >= 0 { // any other key is full
		s.rows[i].value.refund(n)
		k.markLocked(s, i, now)
	}
	s.mu.Unlock()
}

// PauseFor empties key's bucket and grants it nothing for d.
func (k *Keyed[K]) PauseFor(key K, d time.Duration) {
	if d > 0 {
		k.update(key, toOwe, func(a *account, now time.Duration) { a.pause(now, d) })
	}
}

// Stats returns the present counts and the totals. They are read one by one, so
// under load they may not be of quite the same moment.
func (k *Keyed[K]) Stats() KeyedStats {
	return KeyedStats{
		Keys:        k.keys.Load(),
		KeysRefused: k.keysRefused.Load(),
		Waiting:     k.waiting.Load(),
		Rejected:    k.rejected.Load(),
		WaitTime:    time.Duration(k.waitTime.Load()),
	}
}
