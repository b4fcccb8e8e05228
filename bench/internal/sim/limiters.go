package sim

import (
	"context"
	"time"

	xsync "golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

// A Limiter makes the thing under test. It is called in virtual time, where
// whatever keeps time must be made.
type Limiter func() (do Do, closeLimiter func())

// Do runs work once it is admitted, or refuses with [sluice.ErrOverloaded].
type Do func(ctx context.Context, work Work) error

// Work is a call to the downstream.
type Work = func(context.Context) error

// Semaphore admits limit calls at once.
func Semaphore(limit int, opts ...semaphore.Option) Limiter {
	return func() (Do, func()) {
		s := semaphore.NewWeighted(int64(limit), opts...)
		return func(ctx context.Context, work Work) error { return s.Do(ctx, 1, work) }, func() {}
	}
}

// XSync admits limit calls at once, with the semaphore of x/sync.
func XSync(limit int) Limiter {
	return func() (Do, func()) {
		s := xsync.NewWeighted(int64(limit))
		return func(ctx context.Context, work Work) error {
			if err := s.Acquire(ctx, 1); err != nil {
				return err
			}
			defer s.Release(1)
			return work(ctx)
		}, func() {}
	}
}

// BucketWait has each call wait for a token.
func BucketWait(perSecond float64, burst int) Limiter {
	return bucket(perSecond, burst, (*tokenbucket.Bucket).Wait)
}

// BucketAllow refuses a call that finds no token.
func BucketAllow(perSecond float64, burst int) Limiter {
	return bucket(perSecond, burst, func(b *tokenbucket.Bucket, _ context.Context) error {
		if !b.Allow() {
			return sluice.ErrOverloaded
		}
		return nil
	})
}

func bucket(perSecond float64, burst int, take func(*tokenbucket.Bucket, context.Context) error) Limiter {
	return func() (Do, func()) {
		b := tokenbucket.New(rate.Limit(perSecond), burst)
		return func(ctx context.Context, work Work) error {
			if err := take(b, ctx); err != nil {
				return err
			}
			return work(ctx)
		}, func() {}
	}
}

// Pool lends each call one of size resources, which take dial to make. It is
// full when the first call arrives, and replaces those that late calls cost it.
func Pool(size int, dial, maxWait time.Duration) Limiter {
	dial++ // a round dial would end in the same instant as a round wait, and race it
	return func() (Do, func()) {
		p, err := pool.New(pool.Hooks[struct{}]{
			New: func(ctx context.Context) (struct{}, error) {
				select {
				case <-time.After(dial):
					return struct{}{}, nil
				case <-ctx.Done():
					return struct{}{}, ctx.Err()
				}
			},
		}, pool.Config{
			MaxSize: size, MinIdle: size, MaxWait: maxWait,
			// Lifetimes are drawn at random, without our seed.
			MaxLifetime: pool.Never, MaxIdleTime: pool.Never, NewTimeout: pool.Never,
		})
		must(err)
		time.Sleep(time.Duration(size) * dial)
		return func(ctx context.Context, work Work) error {
			return p.Do(ctx, func(ctx context.Context, _ struct{}) error { return work(ctx) })
		}, func() { must(p.Close(context.Background())) }
	}
}
