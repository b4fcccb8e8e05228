package redislimit

import (
	"context"
	"errors"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/tokenbucket"
)

// A Bucket is a token bucket that many processes draw on. In any span t of the
// server's clock they are granted at most burst + rate*t tokens between them.
// The one slack is that waiters who wake late may spend what up to 5ms earned
// beyond the burst, so that a small burst does not lower the rate.
//
// Its methods are safe for concurrent use, and panic if given a negative number
// of tokens.
type Bucket struct{ line line }

var _ sluice.Pacer = (*Bucket)(nil)

// NewBucket returns the bucket named key, which earns r tokens a second and holds
// up to burst. One that nobody has used lately is full. NewBucket does not contact
// the server.
//
// The rate must be from 1e-8 to 1e12, so neither 0 nor [rate.Inf], and the burst
// from 1 to 1e15.
func NewBucket(c Client, key string, r rate.Limit, burst int, opts ...Option) (*Bucket, error) {
	cfg, err := newConfig("Bucket", c, "key", key, opts)
	if err != nil {
		return nil, err
	}
	p, err := newPlan(r, burst)
	if err != nil {
		return nil, err
	}
	return &Bucket{line{link: newLink(c, cfg), plan: p, key: bucketKey(key)}}, nil
}

// TryTake takes n tokens if the bucket has them, and otherwise none. It never
// overtakes a waiter of this process. TryTake of 0 reads the balance.
//
// A refusal is not an error. The error is ctx.Err() if ctx ends before the
// answer, and matches [sluice.ErrUnavailable] in an outage.
func (b *Bucket) TryTake(ctx context.Context, n int) (tokenbucket.Decision, error) {
	d, err := b.line.ask(ctx, request{n: int64(n)})
	if f := b.standIn(err); f != nil {
		if local := f.TryTake(n); local.RetryAfter != rate.InfDuration || int64(n) > b.line.burst {
			return local, nil
		}
	}
	return d, err
}

// WaitN waits until it can take n tokens.
//
// The waiters of one process are served in the order they came, and ask the
// server together, when tokens are due and at least once a second. Processes
// compete for tokens on equal terms but form no queue, so a steady stream of
// small requests in one can keep a large request in another waiting.
//
// WaitN fails with:
//   - ctx.Err(), if ctx ends first;
//   - [sluice.ErrTooLarge], if n is above the burst;
//   - [sluice.ErrOverloaded] and [context.DeadlineExceeded] both, without waiting,
//     if the balance, any pause and this process's waiters rule out being served
//     by ctx's deadline; [sluice.RetryAfter] then gives the least it would take;
//   - [sluice.ErrOverloaded], beyond [WithMaxWaiters];
//   - [sluice.ErrUnavailable], in an outage.
func (b *Bucket) WaitN(ctx context.Context, n int) error {
	r := request{n: int64(n), waits: true, deadline: never}
	if deadline, ok := ctx.Deadline(); ok {
		r.deadline = deadline.Sub(b.line.epoch)
	}
	_, err := b.line.ask(ctx, r)
	if f := b.standIn(err); f != nil {
		if local := f.WaitN(ctx, n); !errors.Is(local, sluice.ErrTooLarge) {
			return local
		}
	}
	return err
}

// standIn returns the fallback, if there is one and err calls for it.
func (b *Bucket) standIn(err error) *tokenbucket.Bucket {
	f := b.line.fallback
	if f == nil || !isOutage(err) {
		return nil
	}
	f.PauseFor(b.line.pauseLeft()) // it may be another process's
	return f
}

// PauseFor empties the bucket and has it earn and grant nothing for d, in every
// process: call it when the far side says to back off. It never shortens a pause,
// and does nothing unless d is positive.
//
// It holds this process at once, and does not wait for the server. If the server
// is away, that is logged, and it is told what remains when it returns.
func (b *Bucket) PauseFor(d time.Duration) {
	if d <= 0 {
		return
	}
	b.line.pause(min(d, maxPause))
	if f := b.line.fallback; f != nil {
		f.PauseFor(d)
	}
}

// Resume ends a pause, whichever process began it. Waiters in other processes
// notice within about a second. It fails as [Bucket.TryTake] does, and the pause
// may then still stand on the server; the fallback resumes even in an outage.
func (b *Bucket) Resume(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	r := b.line.resume()
	if f := b.line.fallback; f != nil {
		f.Resume()
	}
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}
