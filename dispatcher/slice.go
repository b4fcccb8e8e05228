package dispatcher

import (
	"context"
	"iter"
	"reflect"
	"sync/atomic"
)

// FromSlice returns a stream of items. It does not copy the slice. It is the
// quickest source for [Map] and [ForEach], whose workers read it directly.
//
//go:noinline
func FromSlice[T any](items []T) Stream[T] {
	return func(ctx context.Context) iter.Seq2[T, error] {
		if c, ok := ctx.(*cursor[T]); ok {
			c.items = items
			return nil
		}
		return func(yield func(T, error) bool) {
			for i := 0; i < len(items) && ctx.Err() == nil; i++ {
				if !yield(items[i], nil) {
					return
				}
			}
			yieldErr(yield, ctx.Err())
		}
	}
}

// A cursor lets workers take the items of a FromSlice for themselves, so that no
// item has to pass from one goroutine to another. They can, because reading a
// slice neither blocks nor has effects. The zero value is empty.
type cursor[T any] struct {
	items           []T
	context.Context              // nil: only here so that a stream can be called with the cursor
	_               [48]byte     // keeps next off the cache line of what is only read
	next            atomic.Int64 // may run past the end
}

// load reports whether in is a stream of FromSlice, and if so gets its items.
//
// No other stream may be called with the cursor, since it could pass that on to
// a FromSlice that it wraps. So in is first known by its code, which the streams
// of FromSlice share as long as that is not inlined. A miss only costs speed.
func (c *cursor[T]) load(in Stream[T]) bool {
	if reflect.ValueOf(in).Pointer() != reflect.ValueOf(FromSlice[T](nil)).Pointer() {
		return false
	}
	in(c)
	return true
}

// left returns how many items have yet to be taken.
func (c *cursor[T]) left() int { return int(max(int64(len(c.items))-c.next.Load(), 0)) }

// take moves the next item to into, and reports whether there was one.
func (c *cursor[T]) take(into *input[T]) bool {
	i := c.next.Add(1) - 1
	if i >= int64(len(c.items)) {
		return false
	}
	into.item, into.index = c.items[i], int(i)
	return true
}

// close gives up the items that are left.
func (c *cursor[T]) close() { c.next.Store(int64(len(c.items))) }
