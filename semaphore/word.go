package semaphore

import (
	"sync/atomic"

	"github.com/sluice/sluice/internal/cacheline"
)

// word is the fast path: all that Acquire and Release need while nobody waits.
//
//	bit 63   bit 62    bits 31-61   bits 0-30
//	frozen   partial   free         held
//
// Invariant: unless the word is frozen, nobody waits, the semaphore is open,
// at least free is free and at least held is held. The fast path only moves
// weight between the two counts, so their sum is constant and neither
// overflows. Each decision rests on the word alone, so it does not matter what
// happened between a load and a swap that finds the same value.
//
// The slow path freezes the word, under the lock, before it decides anything. A
// frozen word is changed only under the lock.
type word struct{ atomic.Uint64 }

const (
	frozen    = 1 << 63
	partial   = 1 << 62 // the true counts are larger than the word's
	countBits = 31
	maxCount  = 1<<countBits - 1

	// Adding this to the word moves one unit from held to free.
	releaseOne = 1<<countBits - 1
)

func freeOf(w uint64) uint64 { return w >> countBits & maxCount }
func heldOf(w uint64) uint64 { return w & maxCount }

// pack returns the word for a limit of which held is in use. A limit too wide
// for the word gets a share of each count, so that a budget of many gigabytes
// still runs mostly on the fast path.
func pack(limit, held int64) uint64 {
	free := max(limit-held, 0)
	var flags uint64
	if max(limit, held) > maxCount {
		flags, free, held = partial, min(free, maxCount/2), min(held, maxCount/2)
	}
	return flags | uint64(free)<<countBits | uint64(held)
}

// A negative n converts to a huge one, and so is left to the slow path.
func hasFree(w uint64, n int64) bool { return w < frozen && uint64(n) <= freeOf(w) }
func hasHeld(w uint64, n int64) bool { return w < frozen && uint64(n) <= heldOf(w) }

// acquire takes n, if the word is still w and w allows it.
func (s *word) acquire(w uint64, n int64) bool {
	return hasFree(w, n) && s.CompareAndSwap(w, w-uint64(n)*releaseOne)
}

// release gives n back, if the word is still w and w allows it.
func (s *word) release(w uint64, n int64) bool {
	return hasHeld(w, n) && s.CompareAndSwap(w, w+uint64(n)*releaseOne)
}

// reload is Load for a caller who has lost a race.
func (s *word) reload() uint64 {
	cacheline.BackOff()
	return s.Load()
}

// freeze stops the fast path and returns the word as it left it.
func (s *word) freeze() uint64 {
	if w := s.Load(); w&frozen != 0 {
		return w
	}
	return s.Or(frozen)
}
