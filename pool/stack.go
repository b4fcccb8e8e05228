package pool

import (
	"iter"
	"slices"
	"sync/atomic"

	"github.com/sluice/sluice/internal/cacheline"
)

// stack is the fast path: the idle resources, with the one used last on top.
//
// Its word names the top by its id, an index into a table, because a pointer
// would leave no room for a version:
//
//	bit 63   bits 32-62   bits 0-31
//	frozen   version      id of the top, or 0
//
// Invariant: unless the word is frozen, nobody waits, the pool is open and has
// no surplus, and no idle resource is retired. Every push and every thaw changes
// the version. So a swap that succeeds proves that whatever was read since its
// load still holds: the top's link, the reserve, a resource's retired flag.
//
// The slow path freezes the word, under the lock, before it decides anything. A
// frozen word is changed only under the lock.
type stack[T any] struct {
	word atomic.Uint64
	_    [cacheline.Size - 8]byte

	// Written while frozen.
	reserve atomic.Int64 // a pop that would leave fewer needs the slow path, to make a spare
	table   atomic.Pointer[[]atomic.Pointer[resource[T]]]
	freeIDs []uint32
}

const (
	frozen     = 1 << 63
	oneVersion = 1 << 32
	idMask     = oneVersion - 1
)

// A resource's link is its height in the stack, from 1 at the bottom, above the
// id of the resource beneath it.
func heightOf(link uint64) int64 { return int64(link >> 32) }

func withTop(w, link uint64) uint64 { return w&^idMask | link&idMask }

func nextVersion(w uint64) uint64 { return w&frozen | (w+oneVersion)&^frozen }

// top returns the resource that a word or a link names, and its link. If w is
// out of date, they may be anything.
func (s *stack[T]) top(w uint64) (*resource[T], uint64) {
	if id := w & idMask; id != 0 {
		if r := (*s.table.Load())[id].Load(); r != nil {
			return r, r.link.Load()
		}
	}
	return nil, 0
}

// pop takes the top, or returns nil if that is for the slow path to decide.
func (s *stack[T]) pop() *resource[T] {
	for {
		w := s.word.Load()
		r, link := s.top(w)
		if w&frozen != 0 || heightOf(link) <= s.reserve.Load() {
			return nil
		}
		if s.word.CompareAndSwap(w, withTop(w, link)) {
			return r
		}
		cacheline.BackOff()
	}
}

// push puts r on top, unless that is for the slow path to decide.
func (s *stack[T]) push(r *resource[T]) bool {
	for {
		w := s.word.Load()
		if w&frozen != 0 || r.retired.Load() {
			return false
		}
		if s.word.CompareAndSwap(w, s.stackOn(w, r)) {
			return true
		}
		cacheline.BackOff()
	}
}

// stackOn links r to the top of w, and returns the word that has r on top.
func (s *stack[T]) stackOn(w uint64, r *resource[T]) uint64 {
	_, beneath := s.top(w)
	link := withTop(beneath+1<<32, w)
	if r.link.Load() != link { // it mostly goes back where it was, and a store is dear
		r.link.Store(link)
	}
	return withTop(nextVersion(w), uint64(r.id))
}

// len needs no lock, but is exact only under it.
func (s *stack[T]) len() int64 {
	_, link := s.top(s.word.Load())
	return heightOf(link)
}

// plainlyEmpty reports that there is no idle resource, without the lock.
func (s *stack[T]) plainlyEmpty() bool { return s.word.Load()&idMask == 0 }

func (s *stack[T]) freeze() {
	if s.word.Load()&frozen == 0 {
		s.word.Or(frozen)
	}
}

// The methods below need a frozen word.

func (s *stack[T]) thaw(reserve int64) {
	if s.reserve.Load() != reserve {
		s.reserve.Store(reserve)
	}
	s.word.Store(nextVersion(s.word.Load()) &^ frozen)
}

func (s *stack[T]) popLocked() *resource[T] {
	w := s.word.Load()
	r, link := s.top(w)
	if r != nil {
		s.word.Store(withTop(w, link))
	}
	return r
}

func (s *stack[T]) pushLocked(r *resource[T]) { s.word.Store(s.stackOn(s.word.Load(), r)) }

// removeLocked takes out the resources that unwanted picks, and returns them.
// It asks about each once, from the top down.
func (s *stack[T]) removeLocked(unwanted func(r *resource[T], height int64) bool) (removed []*resource[T]) {
	var kept []*resource[T]
	w := s.word.Load()
	for r, link := s.top(w); r != nil; r, link = s.top(link) {
		if unwanted(r, heightOf(link)) {
			removed = append(removed, r)
		} else {
			kept = append(kept, r)
		}
	}
	w = withTop(w, 0)
	for _, r := range slices.Backward(kept) {
		w = s.stackOn(w, r)
	}
	s.word.Store(w)
	return removed
}

// enrolLocked gives r an id. The table never shrinks, so that any id in an old
// word is still in range.
func (s *stack[T]) enrolLocked(r *resource[T]) {
	if len(s.freeIDs) == 0 {
		old := s.slots()
		table := make([]atomic.Pointer[resource[T]], max(2*len(old), 8))
		for id := range old {
			table[id].Store(old[id].Load())
		}
		for id := len(table) - 1; id >= max(len(old), 1); id-- {
			s.freeIDs = append(s.freeIDs, uint32(id))
		}
		s.table.Store(&table)
	}
	last := len(s.freeIDs) - 1
	r.id, s.freeIDs = s.freeIDs[last], s.freeIDs[:last]
	s.slots()[r.id].Store(r)
}

func (s *stack[T]) forgetLocked(r *resource[T]) {
	s.slots()[r.id].Store(nil)
	s.freeIDs = append(s.freeIDs, r.id)
}

// enrolledLocked yields every live resource, idle or not.
func (s *stack[T]) enrolledLocked() iter.Seq[*resource[T]] {
	return func(yield func(*resource[T]) bool) {
		table := s.slots()
		for id := range table {
			if r := table[id].Load(); r != nil && !yield(r) {
				return
			}
		}
	}
}

func (s *stack[T]) slots() []atomic.Pointer[resource[T]] {
	if table := s.table.Load(); table != nil {
		return *table
	}
	return nil
}
