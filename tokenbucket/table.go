package tokenbucket

// A table is a hash table whose rows lie side by side. Unlike a map it is hashed
// once for both shard and row, is updated in place, can be swept a page at a
// time, and gives memory back.
//
// Invariant: each row is on the one chain that starts at the head for its hash.
// A link is a row's index plus one, and 0 ends a chain.
type table[K comparable, V any] struct {
	heads []uint32
	rows  []row[K, V]
}

type row[K comparable, V any] struct {
	hash, next uint32
	key        K
	value      V
}

func (t *table[K, V]) head(hash uint32) *uint32 {
	return &t.heads[uint64(hash)*uint64(len(t.heads))>>32]
}

// find returns the index of key's row, or -1.
func (t *table[K, V]) find(hash uint32, key K) int {
	if len(t.heads) == 0 {
		return -1
	}
	for link := *t.head(hash); link != 0; {
		r := &t.rows[link-1]
		if r.hash == hash && r.key == key {
			return int(link - 1)
		}
		link = r.next
	}
	return -1
}

// add returns the index of a new row for key, which must not have one.
func (t *table[K, V]) add(hash uint32, key K, value V) int {
	if len(t.rows) == cap(t.rows) {
		t.resize()
	}
	head := t.head(hash)
	t.rows = append(t.rows, row[K, V]{hash, *head, key, value})
	*head = uint32(len(t.rows))
	return len(t.rows) - 1
}

// remove deletes row i, and moves the last row into its place.
func (t *table[K, V]) remove(i int) {
	last := len(t.rows) - 1
	*t.linkTo(i) = t.rows[i].next
	if i != last {
		*t.linkTo(last) = uint32(i + 1)
		t.rows[i] = t.rows[last]
	}
	t.rows[last] = row[K, V]{}
	t.rows = t.rows[:last]
}

func (t *table[K, V]) linkTo(i int) *uint32 {
	link := t.head(t.rows[i].hash)
	for *link != uint32(i+1) {
		link = &t.rows[*link-1].next
	}
	return link
}

// shrink gives memory back if over half of it is unused. Rows keep their indexes.
func (t *table[K, V]) shrink() {
	switch {
	case len(t.rows) == 0:
		*t = table[K, V]{}
	case len(t.rows) < cap(t.rows)/2:
		t.resize()
	}
}

// resize leaves room for a quarter more: doubling would waste too much on a
// million keys.
func (t *table[K, V]) resize() {
	size := len(t.rows) + len(t.rows)/4 + 1
	t.rows = append(make([]row[K, V], 0, size), t.rows...)
	t.heads = make([]uint32, 2*size)
	for i := range t.rows {
		head := t.head(t.rows[i].hash)
		t.rows[i].next, *head = *head, uint32(i+1)
	}
}
