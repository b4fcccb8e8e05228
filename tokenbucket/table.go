package tokenbucket

import (
	"math"
	"slices"
)

// A table is a hash table with linear probing. Unlike a map it is hashed once for
// both shard and row, is updated in place at the cost of one cache miss, can be
// swept a page at a time, and gives memory back.
//
// Invariant: no row is vacant between a key's home and its row, and at least one
// row is vacant, if there are any.
type table[K comparable, V any] struct {
	rows []row[K, V]
	used int
}

type row[K comparable, V any] struct {
	hash  uint32 // 0 if the row is vacant, and so never a key's hash
	key   K
	value V
}

func (t *table[K, V]) home(hash uint32) int { return int(uint64(hash) * uint64(len(t.rows)) >> 32) }

func (t *table[K, V]) next(i int) int {
	if i+1 == len(t.rows) {
		return 0
	}
	return i + 1
}

// find returns the index of key's row, or -1.
func (t *table[K, V]) find(hash uint32, key K) int {
	if len(t.rows) == 0 {
		return -1
	}
	for i := t.home(hash); t.rows[i].hash != 0; i = t.next(i) {
		if r := &t.rows[i]; r.hash == hash && r.key == key {
			return i
		}
	}
	return -1
}

// add returns the index of a new row for key, which must not have one. The table
// must not be crowded.
func (t *table[K, V]) add(hash uint32, key K, value V) int {
	i := t.home(hash)
	for t.rows[i].hash != 0 {
		i = t.next(i)
	}
	t.rows[i] = row[K, V]{hash, key, value}
	t.used++
	return i
}

// remove vacates row i, and closes the gap with later rows, telling moved of each.
func (t *table[K, V]) remove(i int, moved func(from, to int)) {
	for j := t.next(i); t.rows[j].hash != 0; j = t.next(j) {
		// Taken as unsigned, differences keep their order round the end.
		if uint(j-t.home(t.rows[j].hash)) >= uint(j-i) {
			t.rows[i] = t.rows[j]
			moved(j, i)
			i = j
		}
	}
	t.rows[i] = row[K, V]{}
	t.used--
}

// load returns the band for the share of rows in use: any lower wastes memory, and
// any higher makes for long probes. A small table is likely to be in the cache,
// where probes are cheap, and has its shard's fixed cost to make up for.
func load(keys int) (least, most float64) {
	if keys < 256 {
		return 0.72, 0.86
	}
	return 0.66, 0.75
}

func (t *table[K, V]) crowded() bool {
	_, most := load(t.used + 1)
	return float64(t.used+1) > most*float64(len(t.rows))
}

// resize moves the keys to a table with room for so many.
func (t *table[K, V]) resize(keys int) {
	old := t.rows
	least, _ := load(keys)
	rows := slices.Grow([]row[K, V](nil), int(math.Ceil(float64(keys)/least)))
	*t = table[K, V]{rows: rows[:cap(rows)]} // all that the allocator set aside
	for i := range old {
		if r := &old[i]; r.hash != 0 {
			t.add(r.hash, r.key, r.value)
		}
	}
}
