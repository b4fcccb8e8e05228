package dispatcher

// A ring is a first-in, first-out queue that grows on demand and keeps no
// reference to what has left it. The zero value is empty.
type ring[T any] struct {
	buf       []T // its length is 0 or a power of two
	head, len int
}

// at returns the i'th element from the front, which is valid until the next push.
func (r *ring[T]) at(i int) *T { return &r.buf[(r.head+i)&(len(r.buf)-1)] }

func (r *ring[T]) push(v T) {
	if r.len == len(r.buf) {
		r.grow()
	}
	*r.at(r.len) = v
	r.len++
}

func (r *ring[T]) pop() (v T) {
	front := r.at(0)
	v, *front = *front, v
	r.head++
	r.len--
	return v
}

func (r *ring[T]) grow() {
	buf := make([]T, max(4, 2*r.len))
	for i := range r.len {
		buf[i] = *r.at(i)
	}
	r.buf, r.head = buf, 0
}
