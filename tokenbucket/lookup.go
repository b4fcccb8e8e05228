package tokenbucket

import (
	"fmt"
	"hash/maphash"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file takes a Keyed's caller to the account of its key, and keeps that
// account's plan fresh. Invariant: the user's limit function runs with no lock
// held, so whoever calls it must look the key up again afterwards.

const askEvery = time.Second

func (k *Keyed[K]) locate(key K) (*shard[K], uint32) {
	hash := maphash.Comparable(k.seed, key)
	return &k.shards[hash%shardCount], uint32(hash>>32) | 1
}

// lock locks s and returns the index of key's row, brought up to date, or -1.
func (k *Keyed[K]) lock(s *shard[K], hash uint32, key K) (i int, now time.Duration) {
	s.mu.Lock()
	i = s.find(hash, key)
	now = time.Since(k.epoch) // under the lock, so that it never runs backwards
	if i >= 0 {
		a := &s.rows[i].value
		a.level.advance(&a.plan, now)
	}
	return i, now
}

func (k *Keyed[K]) markLocked(s *shard[K], i int, now time.Duration) {
	s.markLocked(i, now)
	k.sweepBy(now, waitq.Later(now, sweepEvery))
}

// takeIfKnown is the fast path. It decides unless the key needs a row, a fresh
// plan or its Bucket.
func (k *Keyed[K]) takeIfKnown(key K, n int) (v verdict) {
	s, hash := k.locate(key)
	if i, now := k.lock(s, hash, key); i >= 0 {
		switch a := &s.rows[i].value; {
		case a.bucket != nil || k.stale(a, now):
		case a.level.spend(&a.plan, now, a.plan.price(n)):
			v = granted
		default:
			v = refused
		}
	}
	s.mu.Unlock()
	return v
}

func (k *Keyed[K]) stale(a *account, now time.Duration) bool { return k.limit != nil && now >= a.askAt }

// An errand is why a caller comes for a key. It decides what happens to a new key
// at the cap.
type errand uint8

const (
	toTake errand = iota // can be refused, and tried again later
	toOwe                // is for work already done, so a refusal would forgive it
)

// update calls op on key's account, under its shard's lock, and returns 0. If the
// key is new and there is no place for it, update returns when to try again.
func (k *Keyed[K]) update(key K, e errand, op func(*account, time.Duration)) (retryAfter time.Duration) {
	s, hash := k.locate(key)
	i, now := k.lock(s, hash, key)
	t := k.fixed
	if i < 0 && t == nil || i >= 0 && k.stale(&s.rows[i].value, now) {
		t, i, now = k.askLocked(s, hash, key, i, now)
	}
	for i < 0 {
		// An unlimited key stays full, so it gives a spare place back on demand.
		spare := retryAfter > 0 && (e == toOwe || t.plan.unlimited())
		if k.reserve(spare) {
			i = s.addLocked(hash, key, account{level{at: now}, t, waitq.Later(now, askEvery)}, now)
			k.markLocked(s, i, now)
			break
		}
		s.mu.Unlock()
		if retryAfter > 0 {
			k.keysRefused.Add(1)
			return retryAfter
		}
		retryAfter = k.makeRoom()
		i, now = k.lock(s, hash, key) // another caller may have added this very key
	}
	op(&s.rows[i].value, now)
	s.mu.Unlock()
	return 0
}

// askLocked asks for key's limit and applies it to its row, if it has one. It
// drops the lock meanwhile, and leaves it dropped if the asking panics.
func (k *Keyed[K]) askLocked(s *shard[K], hash uint32, key K, i int, now time.Duration) (*terms, int, time.Duration) {
	if i >= 0 {
		s.rows[i].value.askAt = waitq.Later(now, askEvery) // others go on with the old plan
	}
	s.mu.Unlock()
	r, burst := k.limit(key)
	mustBeValid(r, burst)

	i, now = k.lock(s, hash, key)
	t := s.termsLocked(r, burst)
	if i >= 0 && s.rows[i].value.plan != t.plan {
		s.rows[i].value.setTerms(now, t)
		k.markLocked(s, i, now)
	}
	return t, i, now
}

// keepAskingLocked sees to it that a new plan reaches a's waiters even if no other
// call comes: at rate 0 they would otherwise wait for ever.
func (k *Keyed[K]) keepAskingLocked(key K, a *account, now time.Duration) {
	t := a.terms
	if k.limit != nil && !t.asking {
		t.asking = true
		time.AfterFunc(a.askAt-now, func() { k.askForWaiters(key, t) })
	}
}

// askForWaiters runs on a timer, where a panic would end the program.
func (k *Keyed[K]) askForWaiters(key K, t *terms) {
	s, hash := k.locate(key)
	defer func() {
		if v := recover(); v != nil {
			t.bucket.failAll(fmt.Errorf("tokenbucket: the limit function panicked: %v", v))
		}
		i, now := k.lock(s, hash, key)
		defer s.mu.Unlock()
		t.asking = false
		if t.bucket.q.Len() > 0 { // so the key cannot have been forgotten
			k.keepAskingLocked(key, &s.rows[i].value, now)
		}
	}()
	if t.bucket.q.Len() > 0 {
		k.update(key, toTake, func(*account, time.Duration) {})
	}
}
