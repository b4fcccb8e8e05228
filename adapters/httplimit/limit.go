package httplimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/semaphore"
)

// errPanicked is the outcome that a gate is given for work that never returned.
var errPanicked = errors.New("httplimit: panic or Goexit while holding a slot")

// Limit returns middleware that holds a weight of 1 in g while the handler runs,
// until it returns or panics. Give it a semaphore with [semaphore.WithShedding],
// so that under lasting overload the requests that get in are still fresh. It
// takes [WithMaxWait] and [WithRefusal], and panics if g is nil.
//
// A request that is not admitted, for whatever reason, gets 503 Service
// Unavailable, with no word of the cause. Its Retry-After is the delay that the
// gate's error carries, rounded up to whole seconds: at least 1, which is also
// the default, and at most a day.
//
// A request leaves the queue when its client hangs up. But over HTTP/1, net/http
// cannot see that while the request's body is unread, so the wait always has a
// bound. One that reaches it is refused with [sluice.ErrOverloaded]; to the
// gate, it looks like a caller who cancelled. Set the server's ReadTimeout too:
// a slow upload holds its slot while the handler reads it.
//
// The handler gets the server's own ResponseWriter, so it can flush, hijack and
// use an [http.ResponseController]. A stream holds its slot for as long as its
// handler runs, so long-lived ones are best given a gate of their own. If the
// gate withdraws the slot, the request's context is cancelled.
func Limit(g sluice.Gate, opts ...Option) func(http.Handler) http.Handler {
	if g == nil {
		panic("httplimit: Limit needs a gate, not nil")
	}
	c := configure("Limit", opts, "WithMaxWait", "WithRefusal")
	// The type must be exact: a gate that embeds a semaphore has its methods,
	// but may have an Enter of its own.
	sem, _ := g.(*semaphore.Weighted)
	if c.maxWait == 0 && sem == nil {
		panic(fmt.Sprintf("httplimit: WithMaxWait(0) leaves a %T no time to answer", g))
	}
	tooLong := fmt.Errorf("httplimit: %w: no room within %v", sluice.ErrOverloaded, c.maxWait)
	return func(next http.Handler) http.Handler {
		return &limiter{next, g, sem, c.maxWait, time.Now(), tooLong, c.refusal}
	}
}

type limiter struct {
	next    http.Handler
	gate    sluice.Gate
	sem     *semaphore.Weighted // the gate again, if it is one
	maxWait time.Duration
	epoch   time.Time
	tooLong error
	refusal refusal
}

// now is cheaper than time.Now, which reads two clocks.
func (l *limiter) now() time.Duration { return time.Since(l.epoch) }

func (l *limiter) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// A request that need not wait needs no timer.
	if l.sem != nil && r.Context().Err() == nil && l.sem.TryAcquire(1) {
		defer l.sem.Release(1)
		l.next.ServeHTTP(w, r)
	} else if err := l.waitAndServe(w, r); err != nil {
		l.refusal.send(w, r, http.StatusServiceUnavailable, err)
	}
}

// waitAndServe runs the handler, or returns the reason why not.
func (l *limiter) waitAndServe(w http.ResponseWriter, r *http.Request) error {
	ctx := &wait{Context: r.Context(), limiter: l, began: l.now()}
	defer ctx.release()
	if l.sem != nil {
		// It has no room. Even with a maxWait of 0, it gets to give its own reason.
		ctx.arm(l.maxWait)
	}
	inner, leave, err := l.gate.Enter(ctx, 1)
	late := ctx.end()
	if err != nil {
		if late && errors.Is(err, context.Canceled) {
			return l.tooLong
		}
		return err
	}
	outcome := errPanicked
	defer func() { leave(outcome) }()

	switch {
	case inner == ctx: // the gate added nothing, so the timer cannot reach the handler
		l.next.ServeHTTP(w, r)
	case late: // admitted just as the timer cancelled inner
		outcome = l.tooLong
		return outcome
	default:
		admitted := r.WithContext(inner)
		// The server removes an upload's temporary files only if it finds them
		// on the request that it made.
		defer func() { r.MultipartForm = admitted.MultipartForm }()
		l.next.ServeHTTP(w, admitted)
	}
	outcome = nil
	return nil
}
