package tokenbucket

import (
	"math"
	"slices"
	"sync/atomic"
	"time"
)

// A table is a hash table with linear probing, which is searched without a lock
// and changed under its shard's. Unlike a map it is hashed once for both shard
// and row, is updated in place at the cost of one cache miss, can be swept a page
// at a time, and gives memory back.
//
// Invariant: a row's key and scale are written once, before its hash, and a key has
// at most one open word. A row that is removed, or left behind in an old table, has
// its word shut first, so whoever still holds it can take nothing without the lock.
// It never serves another key or scale, so only a move to a new table frees it. No
// row is vacant between a key's home and its row, and at least one is vacant, if
// there are any.
type table[K comparable] []row[K]

type row[K comparable] struct {
	hash  atomic.Uint32 // 0 if the row is vacant; without liveBit once it is removed
	key   K
	scale *scale
	word  atomic.Uint64
	aside atomic.Pointer[account] // if the word cannot hold it; replaced, never changed
	askAt atomic.Int64            // when to ask for the key's limit again
}

const (
	liveBit  = 1
	hashBits = liveBit | 2 // set in every key's hash, so that none is 0 even when removed
)

func (r *row[K]) live() bool { return r.hash.Load()&liveBit != 0 }

func (r *row[K]) askTime() time.Duration { return time.Duration(r.askAt.Load()) }

func (r *row[K]) spend(c *clock, n int) (lack uint64, v verdict) {
	return r.scale.take(c, &r.word, n, r.scale.room, r.askTime())
}

// account returns what a live row holds, given its word. It needs the lock.
func (r *row[K]) account(w uint64) account {
	if w == shut {
		return *r.aside.Load()
	}
	return account{plan: &r.scale.plan, level: r.scale.level(w)}
}

func (r *row[K]) remove() {
	r.hash.Store(r.hash.Load() &^ liveBit)
	r.setAside(nil)
}

func (r *row[K]) setAside(a *account) {
	if r.aside.Load() != a {
		r.aside.Store(a)
	}
}

func (t table[K]) home(hash uint32) int { return int(uint64(hash) * uint64(len(t)) >> 32) }

func (t table[K]) next(i int) int {
	if i+1 == len(t) {
		return 0
	}
	return i + 1
}

// find returns key's row and its index, or nil.
func (t table[K]) find(hash uint32, key K) (*row[K], int) {
	for i := t.home(hash); i < len(t); i = t.next(i) {
		r := &t[i]
		if h := r.hash.Load(); h == hash && r.key == key {
			return r, i
		} else if h == 0 {
			break
		}
	}
	return nil, 0
}

// revive gives key back a row on the scale s that it once had, if there is one.
// Otherwise a key that comes and goes would leave a trail for every search to walk.
func (t table[K]) revive(hash uint32, key K, s *scale) (i int, ok bool) {
	for i = t.home(hash); i < len(t) && t[i].hash.Load() != 0; i = t.next(i) {
		if r := &t[i]; r.hash.Load() == hash&^liveBit && r.scale == s && r.key == key {
			r.hash.Store(hash)
			return i, true
		}
	}
	return 0, false
}

// add returns the index of a new row for key, which must not have a live one. The
// table must not be crowded.
func (t table[K]) add(hash uint32, key K, s *scale) int {
	i := t.home(hash)
	for t[i].hash.Load() != 0 {
		i = t.next(i)
	}
	t[i].key, t[i].scale = key, s
	t[i].hash.Store(hash)
	return i
}

// moveTo returns a table of at least size rows, to which it has moved the live ones.
func (t table[K]) moveTo(size int) table[K] {
	to := slices.Grow(table[K](nil), size)
	to = to[:cap(to)] // all that the allocator set aside
	for i := range t {
		if from := &t[i]; from.live() {
			r := &to[to.add(from.hash.Load(), from.key, from.scale)]
			r.setAside(from.aside.Load())
			r.askAt.Store(from.askAt.Load())
			r.word.Store(from.word.Swap(shut))
		}
	}
	return to
}

// load returns the band for the share of rows that are not vacant: any lower
// wastes memory, and any higher makes for long probes. A small table is likely to
// be in the cache, where probes are cheap, and has its shard's fixed cost to make
// up for.
func load(keys int) (least, most float64) {
	if keys < 256 {
		return 0.64, 0.84
	}
	return 0.62, 0.75
}

func (t table[K]) crowded(rows int) bool {
	_, most := load(rows)
	return float64(rows) > most*float64(len(t))
}

func rowsFor(keys int) int {
	least, _ := load(keys)
	return int(math.Ceil(float64(keys) / least))
}
