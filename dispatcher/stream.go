package dispatcher

import (
	"context"
	"errors"
	"iter"

	"github.com/sluice/sluice/internal/lazyctx"
)

// A Stream is a lazy sequence of items and errors. It does nothing until it is
// ranged over, and starts afresh each time.
//
// Any function of this shape is a source. One that can block should watch the
// context, which ends when its items are no longer wanted. To read a stream, in
// a stage of your own too, use [Stream.All] rather than call it.
type Stream[T any] func(context.Context) iter.Seq2[T, error]

// All returns the stream's elements, for a range loop. Each is an item or an
// error, and more may follow an error.
//
// Once ctx has ended All asks for nothing more, and its last element is the
// context's error, even if the source ended without a word.
func (s Stream[T]) All(ctx context.Context) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		if ctx.Err() != nil || s.forward(ctx, yield) {
			yieldErr(yield, ctx.Err())
		}
	}
}

// forward yields the elements of s until they run out or ctx ends. It reports
// whether the consumer has yet to be told of the latter.
func (s Stream[T]) forward(ctx context.Context, yield func(T, error) bool) (untold bool) {
	r := &relay[T]{outer: ctx, inner: lazyctx.WithCancel(ctx), yield: yield, untold: true}
	defer func() {
		r.inner.Cancel()
		if r.inBody {
			return
		}
		if p := asPanicError(recover()); p != nil {
			panic(p)
		}
	}()
	for item, err := range s(r.inner) {
		if !r.pass(item, err) {
			break
		}
	}
	return r.untold
}

// A relay stands between a source and the body of the loop that reads it.
type relay[T any] struct {
	outer          context.Context  // the loop's
	inner          *lazyctx.Context // the source's
	yield          func(T, error) bool
	passed         int
	inBody, untold bool
}

func (r *relay[T]) pass(item T, err error) (more bool) {
	// The source's deferred calls may wait for its context, so that must end
	// before they run, even if the loop body panics or calls Goexit.
	defer func() {
		if !more {
			r.inner.Cancel()
		}
	}()
	if r.passed++; r.passed == longRun {
		r.inner.Done()
	}
	told := err != nil && reportsEnd(r.outer, err)
	r.inBody = true
	r.untold = r.yield(item, err) && !told
	r.inBody = false
	return r.untold && r.outer.Err() == nil
}

// reportsEnd reports whether err tells the consumer that ctx has ended. An
// ItemError does not, whatever it wraps: consumers skip those.
func reportsEnd(ctx context.Context, err error) bool {
	_, ofItem := err.(*ItemError) //nolint:errorlint // One among joined errors does not count.
	return !ofItem && errors.Is(err, ctx.Err())
}

// yieldErr yields err unless it is nil, and reports whether to go on.
func yieldErr[T any](yield func(T, error) bool, err error) bool {
	var zero T
	return err == nil || yield(zero, err)
}

// Collect returns the items of in that come before its first error, and that
// error. It stops the stream there.
func Collect[T any](ctx context.Context, in Stream[T]) ([]T, error) {
	var got struct { // one allocation, where a range loop's variables take one each
		items []T
		err   error
	}
	in.All(ctx)(func(item T, err error) bool {
		if got.err = err; err == nil {
			got.items = append(got.items, item)
		}
		return err == nil
	})
	return got.items, got.err
}

// FromSeq returns a stream of the values of seq. A sequence cannot see the
// context, so one that blocks holds up the end of the pipeline until it yields.
// Write a [Stream] instead if that matters.
func FromSeq[T any](seq iter.Seq[T]) Stream[T] {
	return FromSeq2(func(yield func(T, error) bool) {
		seq(func(item T) bool { return yield(item, nil) })
	})
}

// FromSeq2 is like [FromSeq], for a sequence of items and errors.
func FromSeq2[T any](seq iter.Seq2[T, error]) Stream[T] {
	return func(ctx context.Context) iter.Seq2[T, error] {
		return func(yield func(T, error) bool) {
			if ctx.Err() == nil {
				for item, err := range seq {
					if !yield(item, err) {
						return
					}
					if ctx.Err() != nil {
						break
					}
				}
			}
			yieldErr(yield, ctx.Err())
		}
	}
}

// FromChan returns a stream of the values received from ch, until ch is closed
// or the context ends. It yields every value that it receives, and leaves the
// rest in the channel.
func FromChan[T any](ch <-chan T) Stream[T] {
	return func(ctx context.Context) iter.Seq2[T, error] {
		return func(yield func(T, error) bool) {
			for ctx.Err() == nil {
				item, ok := receive(ctx, ch)
				if !ok {
					break
				}
				if !yield(item, nil) {
					return
				}
			}
			yieldErr(yield, ctx.Err())
		}
	}
}

// receive reports false if ch is closed or ctx ends first.
func receive[T any](ctx context.Context, ch <-chan T) (item T, ok bool) {
	select {
	case item, ok = <-ch: // much cheaper than a select on two channels
	default:
		select {
		case item, ok = <-ch:
		case <-ctx.Done():
		}
	}
	return item, ok
}
