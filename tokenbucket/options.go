package tokenbucket

import (
	"fmt"
	"time"
)

const defaultMaxKeys = 1 << 20

// An Option configures a [Bucket] or a [Keyed].
type Option func(*config)

type config struct {
	maxWaiters int
	maxKeys    int // 0 if not given
	onWait     func(time.Duration, error)
}

func (c *config) apply(opts []Option) {
	for _, opt := range opts {
		opt(c)
	}
}

// WithMaxWaiters caps the queue at n callers; for a [Keyed], each key's queue.
// The next one fails at once with [sluice.ErrOverloaded]. The default, 0, is no
// cap. It panics if n is negative.
func WithMaxWaiters(n int) Option {
	mustNotBeNegative("waiter cap", n)
	return func(c *config) { c.maxWaiters = n }
}

// WithMaxKeys has a [Keyed] refuse new keys while it holds n. The default is 1<<20.
// It panics unless n is positive, and [New] panics if it is given this option.
func WithMaxKeys(n int) Option {
	if n <= 0 {
		panic(fmt.Sprintf("tokenbucket: the key cap must be positive, not %d", n))
	}
	return func(c *config) { c.maxKeys = n }
}

// WithOnWait has f told of each caller who had to queue: for how long, and the
// error it gets, or nil. f runs on that caller's goroutine, outside any lock.
// Callers who are served or refused at once never reach it.
func WithOnWait(f func(time.Duration, error)) Option {
	return func(c *config) { c.onWait = f }
}
