package redislimit

import (
	"context"
	"math"
	"math/rand/v2"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/waitq"
	"github.com/sluice/sluice/tokenbucket"
)

// Invariant: a line has at most one trip under way, and grants only tokens which
// that trip took. While callers are queued, either a trip is under way or the
// line is blocked and its alarm is set. A blocked line holds only waiters.

const (
	never = time.Duration(math.MaxInt64)

	// maxBatch bounds the callers in one trip, and so the script's running time.
	maxBatch = 512

	// maxSleep bounds how long waiters miss a Resume by another process.
	maxSleep = time.Second

	// Waiters wake up to maxJitter late, or the process with the quickest timer
	// would win every token. The credit for lateness makes up for it.
	maxJitter   = 2 * time.Millisecond
	maxLateness = 5 * time.Millisecond
)

// A line is this process's callers on one bucket, and what it knows of the bucket.
type line struct {
	*link
	plan
	key any

	// q's lock guards the fields below it.
	q       waitq.Queue[request]
	serial  uint64  // of the latest caller
	wanted  float64 // the tokens of all who are queued
	busy    bool    // a trip is under way
	batch   batch   // what it carries
	blocked bool    // the server has refused a waiter who was then at the front

	seen     balance // others only take, so the bucket cannot be ahead of this
	seenAt   time.Duration
	lapsesAt time.Duration // of the credit for lateness

	unsent   time.Duration // the end of a pause that the server does not know of
	pauses   uint64        // calls of PauseFor so far
	retry    *time.Timer   // sends it again after a failure
	resuming *receipt      // of a Resume that has yet to be sent
}

// A request is one call of TryTake or WaitN.
type request struct {
	n        int64
	waits    bool
	deadline time.Duration // of a call that waits
	serial   uint64
	decision tokenbucket.Decision
}

func (l *line) ask(ctx context.Context, r request) (none tokenbucket.Decision, err error) {
	mustNotBeNegative("token count", r.n)
	if err := ctx.Err(); err != nil {
		return none, err
	}
	if r.waits && r.n > l.burst {
		return none, errTooLarge(r.n, "burst", l.burst)
	}
	if err := l.check(l.key); err != nil {
		return none, err
	}
	r.n = min(r.n, l.burst+1) // refused all the same, and does not swamp l.wanted
	done := ctx.Done()

	l.q.Lock()
	now := l.now()
	if l.blocked {
		if d, refused, err := l.judgeLocked(r, l.wanted, l.q.Len(), now); refused {
			l.q.Unlock()
			return d, err
		}
	}
	l.serial++
	r.serial = l.serial
	l.wanted += float64(r.n)
	w := l.q.Push(done, r, now)
	if !l.blocked {
		l.sendLocked(now)
	}
	l.q.Unlock()

	if r, _, err = l.q.Wait(ctx, w, l.leaveLocked); err != nil {
		return none, err
	}
	return r.decision, nil
}

// judgeLocked decides whether r must be refused, rather than queue on a blocked
// line behind so many waiters, who want so many tokens.
func (l *line) judgeLocked(r request, tokens float64, waiters int, now time.Duration) (d tokenbucket.Decision, refused bool, err error) {
	delay := max(l.seenAt+l.delay(l.seen, tokens+float64(r.n))-now, time.Microsecond)
	switch {
	case !r.waits:
		return l.refusal(r.n, 0, delay), true, nil
	case r.deadline-delay <= now:
		return d, true, sluice.WithRetryAfter(&deadlineError{delay, r.deadline - now, waiters}, delay)
	case l.queueFull(waiters):
		return d, true, sluice.WithRetryAfter(errQueueFull(waiters), delay)
	}
	return d, false, nil
}

func (p plan) refusal(n, remaining int64, delay time.Duration) tokenbucket.Decision {
	if n > p.burst {
		delay = rate.InfDuration
	}
	return tokenbucket.Decision{Remaining: int(min(remaining, p.burst)), RetryAfter: delay}
}

// settleLocked ends w's call, and reports whether the caller is there to hear.
func (l *line) settleLocked(w *waitq.Waiter[request], now time.Duration, d tokenbucket.Decision, err error) (heard bool) {
	w.Value.decision = d
	if err == nil {
		heard = l.q.Grant(w, now)
	} else {
		heard = l.q.Fail(w, now, err)
	}
	l.wanted -= float64(w.Value.n)
	if l.q.Front() == nil {
		l.wanted, l.blocked = 0, false // and with it any rounding
	}
	return heard
}

func (l *line) leaveLocked(w *waitq.Waiter[request]) {
	now, first := l.now(), w == l.q.Front()
	l.settleLocked(w, now, tokenbucket.Decision{}, context.Canceled)
	if first && l.blocked && !l.busy {
		l.sleepLocked(now)
	}
}

// sleepLocked sets the alarm for when the first waiter's tokens are due.
func (l *line) sleepLocked(now time.Duration) {
	due := l.seenAt + min(l.delay(l.seen, float64(l.q.Front().Value.n)), maxSleep)
	// The server's clock counts microseconds, so due is up to one late already.
	l.q.SetAlarm(now, due+rand.N(maxJitter-time.Microsecond), l.wake)
}

func (l *line) wake() {
	l.q.Lock()
	defer l.q.Unlock()
	l.sendLocked(l.now())
}

func (l *line) pause(d time.Duration) {
	l.q.Lock()
	defer l.q.Unlock()
	now := l.now()
	l.pauses++
	l.unsent = max(l.unsent, now+d)
	l.seen, l.seenAt = balance{pause: micros(max(d, l.pauseLeftLocked(now)))}, now
	l.sendLocked(now)
}

func (l *line) resume() *receipt {
	l.q.Lock()
	defer l.q.Unlock()
	now := l.now()
	if l.pauseLeftLocked(now) > 0 {
		l.seen, l.seenAt = balance{}, now
	}
	l.unsent = 0
	r := pending(&l.resuming)
	l.sendLocked(now)
	return r
}

func (l *line) pauseLeft() time.Duration {
	l.q.Lock()
	defer l.q.Unlock()
	return l.pauseLeftLocked(l.now())
}

func (l *line) pauseLeftLocked(now time.Duration) time.Duration {
	return l.seenAt + time.Duration(l.seen.pause)*time.Microsecond - now
}
