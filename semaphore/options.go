package semaphore

import (
	"fmt"
	"time"
)

// An Option configures a [Weighted]. Options combine: a caller is refused by
// whichever bound it meets first.
type Option func(*Weighted)

// WithMaxWaiters caps the queue at n callers. The next one fails at once with
// [sluice.ErrOverloaded]. The default, 0, is no cap. It panics if n is negative.
func WithMaxWaiters(n int) Option {
	mustNotBeNegative("waiter cap", n)
	return func(s *Weighted) { s.queue().maxWaiters = n }
}

// WithMaxWait fails a caller with [sluice.ErrOverloaded] once it has waited for
// d. If d is 0, nobody queues. By default only its context ends a caller's
// wait. It panics if d is negative.
func WithMaxWait(d time.Duration) Option {
	mustNotBeNegative("maximum wait", d)
	return func(s *Weighted) {
		e := &s.queue().expiry
		e.bounded, e.maxWait = true, d
	}
}

// WithShedding keeps waits short under lasting overload, by controlled delay.
//
// A burst queues freely. But a queue that has not been empty for a whole
// interval is not a burst. From then on nobody waits longer than target, those
// already queued included: they fail with [sluice.ErrOverloaded]. That lasts
// until nobody has been shed for an interval.
//
// Make interval as long as the bursts you want to absorb, and shorter than your
// callers' patience. Make target about the time that one piece of work takes;
// much less leaves capacity idle between arrivals. It panics unless both are
// positive.
func WithShedding(target, interval time.Duration) Option {
	if target <= 0 || interval <= 0 {
		panic(fmt.Sprintf("semaphore: shedding needs a positive target and interval, not %v and %v", target, interval))
	}
	return func(s *Weighted) {
		e := &s.queue().expiry
		e.target, e.interval = target, interval
	}
}

// WithOnWait has f called for each caller who had to queue, with the time it
// spent there and the error it gets, or nil. f runs on that caller's goroutine,
// outside any lock, and suits a histogram. Callers who are admitted or refused
// at once do not reach it, and pay nothing for it.
func WithOnWait(f func(time.Duration, error)) Option {
	return func(s *Weighted) { s.queue().onWait = f }
}
