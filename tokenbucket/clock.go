package tokenbucket

import (
	"sync/atomic"
	"time"
)

// A clock counts from its first reading. So making a Bucket reads no time, and
// one that is made outside a synctest bubble can be used inside.
type clock struct{ epoch atomic.Pointer[time.Time] }

func (c *clock) now() time.Duration {
	if c.epoch.Load() == nil && c.epoch.CompareAndSwap(nil, new(time.Now())) {
		return 0
	}
	return time.Since(*c.epoch.Load())
}

// follow makes c, which is unused, tell the time of other, which is not.
func (c *clock) follow(other *clock) { c.epoch.Store(other.epoch.Load()) }
