package waitq

import "time"

// Backdate gives w, which was just pushed, the place that it would have had if
// it had joined at since: ahead of all who joined then or later. It is for a
// caller who was first offered something that proved useless.
func (q *Queue[T]) Backdate(w *Waiter[T], since time.Duration) {
	w.Since = since
	next := q.front
	for next.Since < since { // stops at w, if not before
		next = next.next
	}
	if next == w {
		return
	}
	q.back, w.prev.next = w.prev, nil
	w.prev, w.next = next.prev, next
	if next == q.front {
		q.front = w
	} else {
		next.prev.next = w
	}
	next.prev = w
}
