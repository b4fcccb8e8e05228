package waitq

import (
	"math"
	"time"
)

// Later adds two times or spans that are not negative, and stops at the largest
// Duration.
func Later(t, d time.Duration) time.Duration { return t + min(d, math.MaxInt64-t) }

// alarm is the one timer of a queue. It is set only while the queue has waiters.
type alarm struct {
	timer *time.Timer
	at    time.Duration
	set   bool
}

// SetAlarm has ring called at the time at, on its own goroutine and without the
// lock, in place of any earlier setting. The queue must not be empty, and the
// alarm stops when it becomes so. ring must be the same function every time,
// and must expect to find nothing due, since it may race with a new setting.
func (q *Queue[T]) SetAlarm(now, at time.Duration, ring func()) {
	a := &q.alarm
	switch {
	case a.timer == nil:
		a.timer = time.AfterFunc(at-now, ring)
	case a.set && a.at == at && now < at:
		return
	default:
		a.timer.Reset(at - now)
	}
	a.at, a.set = at, true
}

func (a *alarm) stop() {
	if a.set {
		a.timer.Stop()
		a.set = false
	}
}
