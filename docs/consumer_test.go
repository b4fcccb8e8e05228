package docs_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/dispatcher"
)

type broker interface {
	Receive(context.Context) (message, error)
	Ack(context.Context, message) error
	Nack(context.Context, message) error
}

func consume(ctx context.Context, stop <-chan struct{}, b broker, work func(context.Context, message) error) error {
	messages := func(ctx context.Context) iter.Seq2[message, error] {
		return func(yield func(message, error) bool) {
			for {
				m, err := b.Receive(ctx)
				if !yield(m, err) || err != nil {
					return
				}
			}
		}
	}
	return dispatcher.ForEach(ctx, dispatcher.Until(messages, stop), 8, func(ctx context.Context, m message) error {
		if err := work(ctx, m); err != nil {
			return b.Nack(ctx, m)
		}
		return b.Ack(ctx, m)
	}, dispatcher.WithDrainOnError())
}

type message int

// A memoryBroker has the messages 0 to n-1, and then blocks as an empty queue does.
type memoryBroker struct {
	ready         chan message
	acked, nacked atomic.Int64
}

func newMemoryBroker(n int) *memoryBroker {
	b := &memoryBroker{ready: make(chan message, n)}
	for m := range message(n) {
		b.ready <- m
	}
	return b
}

func (b *memoryBroker) Receive(ctx context.Context) (message, error) {
	select {
	case m := <-b.ready:
		return m, nil
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

func (b *memoryBroker) Ack(ctx context.Context, _ message) error  { return count(ctx, &b.acked) }
func (b *memoryBroker) Nack(ctx context.Context, _ message) error { return count(ctx, &b.nacked) }

func count(ctx context.Context, n *atomic.Int64) error {
	if ctx.Err() == nil {
		n.Add(1)
	}
	return ctx.Err()
}

func Example_queueConsumer() {
	b := newMemoryBroker(5)
	stop := make(chan struct{})
	err := consume(context.Background(), stop, b, func(_ context.Context, m message) error {
		if m == 4 {
			close(stop) // the signal comes with all five in hand
		}
		<-stop
		if m == 2 {
			return errors.New("malformed")
		}
		return nil
	})
	fmt.Println(b.acked.Load(), "acknowledged,", b.nacked.Load(), "handed back, error:", err)
	// Output: 4 acknowledged, 1 handed back, error: <nil>
}

func TestConsumerFinishesWhatItTookAndLeavesTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newMemoryBroker(100)
		stop := make(chan struct{})
		time.AfterFunc(1500*time.Millisecond, func() { close(stop) })
		err := consume(t.Context(), stop, b, func(ctx context.Context, _ message) error {
			time.Sleep(time.Second)
			return ctx.Err()
		})
		if err != nil || b.acked.Load() != 16 || len(b.ready) != 84 {
			t.Errorf("%d acknowledged, %d left, error %v; want 16, 84 and none", b.acked.Load(), len(b.ready), err)
		}
	})
}
