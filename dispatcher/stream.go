package dispatcher

import (
	"context"
	"errors"
	"iter"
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
	inner, cancel := context.WithCancel(ctx)
	inBody := false
	defer func() {
		cancel()
		if inBody {
			return
		}
		if p := asPanicError(recover()); p != nil {
			panic(p)
		}
	}()
	// The source's deferred calls may wait for its context, so that must end
	// before they run, even if the loop body panics or calls Goexit.
	untold = true
	pass := func(item T, err error) (more bool) {
		defer func() {
			if !more {
				cancel()
			}
		}()
		told := err != nil && reportsEnd(ctx, err)
		inBody = true
		untold = yield(item, err) && !told
		inBody = false
		return untold && ctx.Err() == nil
	}
	for item, err := range s(inner) {
		if !pass(item, err) {
			break
		}
	}
	return untold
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
	var items []T
	for item, err := range in.All(ctx) {
		if err != nil {
			return items, err
		}
		items = append(items, item)
	}
	return items, nil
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
