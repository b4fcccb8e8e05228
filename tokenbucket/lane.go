package tokenbucket

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/cacheline"
)

// This file is the fast path: a level in one word, for a bucket with no waiter,
// no pause and no credit.
//
// Invariant: a word w that is not shut stands for level{lack: w &^ flags, at:
// base}, on a scale that is the word's for good. A new plan or base takes a new
// word and leaves the old one shut, so a value means the same however long a
// caller stalls between loading it and swapping it. Whoever writes a word counts
// in the earnings up to the time of that change, so until then it is not full.

const (
	// shut sends callers to the lock. Only its holder shuts a word or reopens it.
	shut = 0

	// Any other word has one of these, for whether its last change left a token.
	stocked = 1 << 63
	empty   = 1 << 62
	flags   = stocked | empty

	// maxAmount bounds the earnings since base, the lack and a price, so that no
	// sum overflows or reaches the flags.
	maxAmount = 1<<61 - 1

	// anyDebt is the room of a caller who cannot be refused.
	anyDebt = math.MaxUint64

	// minSpan keeps an absurd rate from taking a new word for every call.
	minSpan = uint64(100 * time.Millisecond)
)

type verdict uint8

const (
	undecided verdict = iota // ask again in a slower way
	granted
	refused
)

// A scale is what gives a word its meaning. It never changes.
type scale struct {
	plan plan
	base time.Duration
	span uint64 // nanoseconds after base whose earnings are at most maxAmount
	room uint64 // the plan's capacity, or as much of it as fits
}

func newScale(p *plan, base time.Duration) scale {
	return scale{*p, base, maxAmount / max(p.gain, 1), p.capacity().atMost(uint128{lo: math.MaxUint64}).lo}
}

func (s *scale) covers(now time.Duration) bool { return uint64(now-s.base) <= s.span }

// split returns the earnings from base to now, which s must cover, and what w
// lacks after them.
func (s *scale) split(w uint64, now time.Duration) (earned, lack uint64) {
	earned = uint64(now-s.base) * s.plan.gain
	return earned, max(w&^flags, earned) - earned
}

// join undoes split.
func (s *scale) join(earned, lack uint64) uint64 {
	if lack+s.plan.cost > s.room {
		return earned + lack | empty
	}
	return earned + lack | stocked
}

func (s *scale) level(w uint64) level { return level{uint128{lo: w &^ flags}, s.base} }

// fits reports whether some word can hold lv, which is up to date and under the
// plan of s.
func (s *scale) fits(lv level, now time.Duration) bool {
	return !lv.paused(now) && !lv.lack.exceeds(uint128{lo: maxAmount}) && s.span >= minSpan
}

// encode returns the word for a level that fits, at a time that s covers.
func (s *scale) encode(lv level) uint64 { return s.join(s.plan.earnings(lv.at-s.base).lo, lv.lack.lo) }

// take tries to spend n tokens, and returns the lack that it leaves. That may grow
// to room, which is s.room or anyDebt. From the time until, it decides nothing. A
// refusal writes nothing, and neither does taking none.
func (s *scale) take(c *clock, word *atomic.Uint64, n int, room uint64, until time.Duration) (uint64, verdict) {
	price := s.plan.price(n)
	for {
		w := word.Load()
		if w == shut {
			return 0, undecided
		}
		if s.plan.unlimited() && (until == forever || c.now() < until) {
			return 0, granted
		}
		// The clock is read after the word, so it is no older than any change
		// that the word shows.
		now := c.now()
		earned, lack := s.split(w, now)
		switch after := lack + price.lo; {
		case now >= until || !s.covers(now) || price.exceeds(uint128{lo: maxAmount}):
			return 0, undecided
		case after > room:
			return lack, refused
		case after > maxAmount:
			return 0, undecided
		case n == 0 || word.CompareAndSwap(w, s.join(earned, after)):
			return after, granted
		}
		cacheline.BackOff()
	}
}

// decision describes what take returned.
func (s *scale) decision(lack uint64, n int, v verdict) Decision {
	lv := level{lack: uint128{lo: lack}}
	return lv.decision(&s.plan, 0, n, uint128{}, v == granted)
}

// allow is take for one token, given a time that was read before the word was
// touched. Then a contended word is held for a moment, not for a whole reading of
// the clock, and a cold one is fetched while the caller goes on.
//
// The call counts as made at now, or just after the word's last change if that is
// later: both lie within it. In the second case the lack looks greater than it is,
// and never like none, but a grant leaves the same amount in the word. So a token
// that seems to be there is. That it is the last, or missing, needs better evidence.
func (s *scale) allow(word *atomic.Uint64, now time.Duration) verdict {
	for {
		w := word.Load()
		earned, lack := s.split(w, now)
		switch after := lack + s.plan.cost; {
		case w == shut || !s.covers(now) || after > maxAmount:
			return undecided
		case s.plan.unlimited():
			return granted
		case after > s.room && w&empty != 0:
			return refused // there was no token now, nor after the last change
		case after > s.room, after+s.plan.cost > s.room && lack != 0:
			return undecided // take reads the clock again
		case word.CompareAndSwap(w, s.join(earned, after)):
			return granted
		}
		cacheline.BackOff()
	}
}

// A lane is a Bucket's word with its scale. It is 64 bytes, so the allocator gives
// it a cache line of its own.
type lane struct {
	word atomic.Uint64
	scale
}

// newLane returns a lane that is shut.
func newLane(p *plan, base time.Duration) *lane { return &lane{scale: newScale(p, base)} }

func (l *lane) spend(c *clock, n int) (lack uint64, v verdict) {
	return l.take(c, &l.word, n, l.room, forever)
}
