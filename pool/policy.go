package pool

import (
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/internal/waitq"
)

// This file is the pool's arithmetic. It reads no clock and no state.

const (
	firstBackoff = 10 * time.Millisecond
	lastBackoff  = time.Second
)

// nextBackoff returns the pause that follows one of d. The first follows 0.
func nextBackoff(d time.Duration) time.Duration { return min(max(2*d, firstBackoff), lastBackoff) }

// drawLifetime returns the lifetime of one resource.
func drawLifetime(longest time.Duration) time.Duration {
	if longest == Never {
		return Never
	}
	return longest - rand.N(longest/5+1)
}

// patience is how long to count on a call of New. It exceeds the timeout so that
// a call that heeds its context gets to report its own error.
func patience(timeout time.Duration) time.Duration { return waitq.Later(timeout, timeout/4) }

// queueIsFull reports whether one more waiter would be one too many.
func queueIsFull(maxWaiters, waiting, limit, inUse int64) bool {
	return maxWaiters > 0 && waiting-max(limit-inUse, 0) >= maxWaiters
}
