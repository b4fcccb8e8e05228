package tokenbucket

import "time"

// epoch has a monotonic reading, and is no later than the moment at which a
// synctest bubble starts. So times are never negative, inside a bubble or out,
// and nothing that is made needs an epoch of its own.
var epoch = func() time.Time {
	now, bubbleStart := time.Now(), time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	return now.Add(-max(now.Sub(bubbleStart), 0))
}()

func clock() time.Duration { return time.Since(epoch) }
