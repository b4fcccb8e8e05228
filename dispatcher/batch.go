package dispatcher

import (
	"context"
	"iter"
	"sync"
	"time"
)

// Batch groups the items of in into slices of up to size. It yields a batch
// when that is full, when maxWait has passed since its first item, before it
// passes on an error, and at the end. A maxWait of 0 means no time limit.
//
// No batch is empty, and each is the consumer's to keep. Batch reads at most
// one batch ahead. It panics if size is below 1 or maxWait is negative.
func Batch[T any](in Stream[T], size int, maxWait time.Duration) Stream[[]T] {
	if size < 1 {
		misuse("batch size %d is below 1", size)
	}
	if maxWait < 0 {
		misuse("negative maxWait %v", maxWait)
	}
	return func(ctx context.Context) iter.Seq2[[]T, error] {
		return func(yield func([]T, error) bool) {
			in := relink(ctx, in)
			if maxWait == 0 {
				batchBySize(in.All(ctx), size, yield)
				return
			}
			b := &batcher[T]{size: size, maxWait: maxWait}
			b.changed.L = &b.mu
			b.run(ctx, in, yield)
		}
	}
}

// batchBySize needs no goroutine, since only the input can complete a batch.
func batchBySize[T any](in iter.Seq2[T, error], size int, yield func([]T, error) bool) {
	var open openBatch[T]
	for item, err := range in {
		if err == nil && open.add(item) < size {
			continue
		}
		if !yieldBatch(yield, open.take(), err) {
			return
		}
	}
	yieldBatch(yield, open.take(), nil)
}

// yieldBatch yields items, if any, then err, if any, and reports whether to go on.
func yieldBatch[T any](yield func([]T, error) bool, items []T, err error) bool {
	return (len(items) == 0 || yield(items, nil)) && yieldErr(yield, err)
}

// An openBatch is the batch being filled. Its room is guessed from the last
// one, not from the size, which may be far more than ever arrives in time.
type openBatch[T any] struct {
	items   []T
	lastLen int
}

// add returns the new length.
func (o *openBatch[T]) add(item T) int {
	if o.items == nil {
		o.items = make([]T, 0, o.lastLen)
	}
	o.items = append(o.items, item)
	return len(o.items)
}

func (o *openBatch[T]) take() []T {
	items := o.items
	o.items, o.lastLen = nil, len(items)
	return items
}

// A batcher fills a batch on a goroutine of its own, so that the consumer can
// take it when its time is up, even while the input blocks.
type batcher[T any] struct {
	size    int
	maxWait time.Duration

	mu       sync.Mutex
	changed  sync.Cond
	open     openBatch[T]
	err      error       // follows the open batch
	sealed   bool        // the batch is full or err is set: the filler waits
	due      time.Time   // when the open batch's time is up
	timer    *time.Timer // only wakes the consumer, so a stale ring does no harm
	left     bool        // the consumer wants no more
	ended    bool        // the input has been unwound
	panicked *PanicError
}

func (b *batcher[T]) run(ctx context.Context, in Stream[T], yield func([]T, error) bool) {
	inner, cancel := context.WithCancel(ctx)
	go b.fill(ctx, in.All(inner))
	func() {
		defer b.leave(cancel)
		for {
			items, more, err := b.next()
			if !yieldBatch(yield, items, err) || !more {
				return
			}
		}
	}()
	if b.panicked != nil {
		panic(b.panicked)
	}
}

func (b *batcher[T]) fill(ctx context.Context, in iter.Seq2[T, error]) {
	returned := false
	defer func() {
		p := asPanicError(recover())
		abortReader(ctx, p)
		b.mu.Lock()
		defer b.mu.Unlock()
		if p != nil {
			b.open.take() // so that no batch delays the panic
		} else if !returned {
			b.err = errSourceExited
		}
		b.ended, b.panicked = true, p
		b.changed.Broadcast()
	}()
	in(b.add)
	returned = true
}

// add is the input's yield. It returns once there is room for another item.
func (b *batcher[T]) add(item T, err error) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.err = err
	if err != nil || b.open.add(item) == b.size {
		b.sealed = true
		b.changed.Broadcast()
	} else if len(b.open.items) == 1 {
		b.startClockLocked()
	}
	for b.sealed && !b.left {
		b.changed.Wait()
	}
	return !b.left
}

func (b *batcher[T]) startClockLocked() {
	b.due = time.Now().Add(b.maxWait)
	if b.timer != nil {
		b.timer.Reset(b.maxWait)
		return
	}
	b.timer = time.AfterFunc(b.maxWait, func() {
		b.mu.Lock() // so as not to ring between the consumer's check and its wait
		defer b.mu.Unlock()
		b.changed.Broadcast()
	})
}

// next waits for a batch, and returns it with the error that follows it.
func (b *batcher[T]) next() (items []T, more bool, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.sealed && !b.ended && (len(b.open.items) == 0 || time.Until(b.due) > 0) {
		b.changed.Wait()
	}
	err, b.err, b.sealed = b.err, nil, false
	b.changed.Broadcast()
	return b.open.take(), !b.ended, err
}

// leave stops the input, and waits until it has been unwound.
func (b *batcher[T]) leave(cancel context.CancelFunc) {
	cancel()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.left = true
	b.changed.Broadcast()
	for !b.ended {
		b.changed.Wait()
	}
	if b.timer != nil {
		b.timer.Stop()
	}
}
