package redislimit

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"time"
)

// Invariant: a trip ends exactly once and within the timeout, whatever the Client
// does.

// A trip is one run of a script. It has a goroutine of its own, so that callers
// can leave a Client that ignores its context.
//
// It is also that context, which ends when the trip does. A second timer, from
// context.WithTimeout, would make every decision measurably slower.
type trip struct {
	link     *link
	script   *script
	key, arg any
	to       receiver
	sent     time.Duration
	watchdog *time.Timer
	over     chan struct{}
	ended    atomic.Bool
}

// A receiver gets the end of a trip. An error is always an outage.
type receiver interface{ receive(reply any, err error) }

// send runs a script in the background, and calls to on another goroutine.
func (l *link) send(s *script, key, arg any, now time.Duration, to receiver) {
	go l.newTrip(s, key, arg, now, to).run()
}

func (l *link) newTrip(s *script, key, arg any, now time.Duration, to receiver) *trip {
	t := &trip{link: l, script: s, key: key, arg: arg, to: to, sent: now, over: make(chan struct{})}
	t.watchdog = time.AfterFunc(l.timeout, t.expire)
	return t
}

var errGoexit = errors.New("the Client called runtime.Goexit")

func (t *trip) run() {
	growStack(0)
	reply, err := any(nil), errGoexit
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the Client panicked: %v", p)
			defer t.link.log().Error("redislimit: the Client panicked", "value", p, "stack", string(debug.Stack()))
		}
		t.watchdog.Stop()
		switch {
		case err == nil:
			t.end(reply, nil)
		case strings.Contains(err.Error(), "WRONGTYPE"):
			t.end([]any{""}, nil) // the server is well, and the value unreadable
		default:
			t.end(nil, errUnavailable(err.Error()))
		}
	}()
	reply, err = t.script.run(t, t.link.client, t.key, t.arg)
}

// growStack grows a new goroutine's stack in one step, while there is little to
// copy. Left to itself, it would double several times deep inside the Client.
//
//go:noinline
func growStack(i int) byte {
	var frame [10 << 10]byte
	return frame[i]
}

func (t *trip) expire() { t.end(nil, errUnavailable("no answer within "+t.link.timeout.String())) }

func (t *trip) end(reply any, err error) {
	if !t.ended.CompareAndSwap(false, true) {
		return
	}
	close(t.over)
	// The outage starts before anyone hears of it, and is logged after.
	if err == nil {
		t.link.answered.Store(int64(t.link.now()))
	} else if t.script != probeScript && t.link.fail(failure{t.key, t.sent, err}) {
		defer t.link.log().Warn("redislimit: outage began", "error", err)
	}
	t.to.receive(reply, err)
}

func (t *trip) Deadline() (time.Time, bool) { return t.link.epoch.Add(t.sent + t.link.timeout), true }
func (t *trip) Done() <-chan struct{}       { return t.over }
func (t *trip) Value(any) any               { return nil }

func (t *trip) Err() error {
	select {
	case <-t.over:
		return context.DeadlineExceeded // nobody is left to ask after any other end
	default:
		return nil
	}
}
