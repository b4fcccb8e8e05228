package tokenbucket

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/cacheline"
)

// A lane is the fast path: a level in one word, for a bucket with no waiter, no
// pause and no credit.
//
// Invariant: an open lane's word w stands for level{lack: w, at: base}. All else
// in a lane is constant. A new plan or base takes a new lane and leaves the old
// one shut for good, so a word means the same however long a caller stalls
// between loading it and swapping it.
//
// A lane is 64 bytes, so the allocator gives it a cache line of its own.
type lane struct {
	word atomic.Uint64
	plan plan
	base time.Duration
	span uint64 // nanoseconds after base whose earnings are at most laneMax
	room uint64 // the plan's capacity, or laneMax if that is less
}

const (
	shut = math.MaxUint64

	// laneMax bounds the earnings since base, the lack and a price, so that
	// their sum is neither shut nor an overflow.
	laneMax = 1 << 62

	// minSpan keeps an absurd rate from making a new lane for every call.
	minSpan = uint64(100 * time.Millisecond)
)

type verdict uint8

const (
	undecided verdict = iota // ask again under the lock
	granted
	refused
)

// newLane returns a lane that is shut.
func newLane(p plan, base time.Duration) *lane {
	l := &lane{plan: p, base: base, span: laneMax / max(p.gain, 1)}
	l.room = p.capacity().atMost(uint128{lo: laneMax}).lo
	l.word.Store(shut)
	return l
}

// take tries to spend n tokens, and returns the lack that it leaves. A refusal
// writes nothing, and neither does taking none.
func (l *lane) take(epoch *time.Time, n int) (lack uint64, v verdict) {
	price := l.plan.price(n)
	for {
		// The clock is read after the word, so it is no older than any change
		// that the word shows.
		w := l.word.Load()
		if w == shut {
			return 0, undecided
		}
		if l.plan.unlimited() {
			return 0, granted
		}
		elapsed := uint64(time.Since(*epoch) - l.base)
		if elapsed > l.span || price.exceeds(uint128{lo: laneMax}) {
			return 0, undecided
		}
		earned := elapsed * l.plan.gain
		lack = max(w, earned) - earned
		if lack+price.lo > l.room {
			if l.room == laneMax {
				return 0, undecided
			}
			return lack, refused
		}
		lack += price.lo
		if n == 0 || l.word.CompareAndSwap(w, earned+lack) {
			return lack, granted
		}
		cacheline.BackOff()
	}
}

func (l *lane) level(w uint64) level { return level{uint128{lo: w}, l.base} }

// open puts lv, which is up to date, in the word of l or of a successor, which
// it returns. If no word can hold lv it returns l, still shut.
func (l *lane) open(lv level) *lane {
	if lv.lack.exceeds(uint128{lo: laneMax}) || l.span < minSpan {
		return l
	}
	if uint64(lv.at-l.base) > l.span {
		l = newLane(l.plan, lv.at)
	}
	l.word.Store(lv.lack.plus(l.plan.earnings(lv.at - l.base)).lo)
	return l
}
