package semaphore

import (
	"math"
	"time"
)

const forever time.Duration = math.MaxInt64

// expiry is the policy for how long a caller may wait. It reads no clock and
// knows nothing of the queue. The zero value lets everyone wait for ever.
type expiry struct {
	bounded          bool // whether maxWait applies
	maxWait          time.Duration
	target, interval time.Duration // 0 without shedding

	began   time.Duration // when the queue last ceased to be empty
	shedAt  time.Duration // when a waiter was last shed, if hasShed
	hasShed bool
}

func (e *expiry) neverQueues() bool { return e.bounded && e.maxWait == 0 }

func (e *expiry) queueBegan(now time.Duration) {
	e.began = now
	if now < e.shedAt {
		e.hasShed = false // the clock of a new synctest bubble
	}
}

func (e *expiry) expired(now time.Duration, why reason) {
	if why == shed {
		e.shedAt, e.hasShed = now, true
	}
}

// left returns how much longer a caller who joined at since may wait, and the
// reason to give it then. It subtracts spans and never adds them to a time, so
// that the longest settings do not overflow, provided that began <= since <= now.
func (e *expiry) left(now, since time.Duration) (time.Duration, reason) {
	left, why := forever, waitedTooLong
	if e.bounded {
		left = e.maxWait - (now - since)
	}
	if e.interval > 0 {
		toShed := e.target - (now - since)
		// Unless the last shedding still holds when its target comes, the
		// caller is safe until the queue has stood for an interval.
		if !e.hasShed || toShed >= e.interval-(now-e.shedAt) {
			toShed = max(toShed, e.interval-(now-e.began))
		}
		if toShed <= left {
			left, why = toShed, shed
		}
	}
	return left, why
}
