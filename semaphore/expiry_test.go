package semaphore

import (
	"testing"
	"time"
)

func TestExpiryAtItsEdges(t *testing.T) {
	calm := expiry{target: 2, interval: 10}
	shedding := expiry{target: 2, interval: 10, hasShed: true, shedAt: 20}
	both := expiry{target: 2, interval: 10, bounded: true, maxWait: 10}
	for _, c := range []struct {
		name              string
		e                 expiry
		began, since, now time.Duration
		left              time.Duration
		why               reason
	}{
		{"no bound", expiry{}, 0, 0, 99, forever, waitedTooLong},
		{"the longest bound", expiry{bounded: true, maxWait: forever}, 5, 5, 6, forever - 1, waitedTooLong},
		{"a burst queues for an interval", calm, 0, 1, 3, 7, shed},
		{"a standing queue allows the target", calm, 0, 9, 10, 1, shed},
		{"shedding outlives an empty queue", shedding, 27, 27, 27, 2, shed},
		{"but not by a whole interval", shedding, 28, 28, 28, 10, shed},
		{"a tie counts as shed, and so prolongs shedding", both, 0, 0, 0, 10, shed},
	} {
		c.e.queueBegan(c.began)
		if left, why := c.e.left(c.now, c.since); left != c.left || why != c.why {
			t.Errorf("%s: got %d and reason %d, want %d and %d", c.name, left, why, c.left, c.why)
		}
	}
}
