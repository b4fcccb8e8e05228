package redislimit

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/lazyctx"
)

// Invariant: every trip ends exactly once and within the timeout, whatever the
// Client does. The first to fail starts an outage, which has one probe under way
// or due until that probe ends it.

const (
	// probeEvery is the rest between a failure and the next try.
	probeEvery = 100 * time.Millisecond

	// An outage that has turned nobody away for forgetAfter is forgotten, so that
	// a limiter out of use stops probing. The next caller finds out for itself.
	forgetAfter = 10 * time.Second

	// A probe that the Client does not return from is replaced after this many
	// timeouts: it may never return, but each one abandoned ties up a goroutine.
	probePatience = 5
)

// A link is a limiter's way to the server, and its clock.
type link struct {
	config
	client Client
	epoch  time.Time
	outage atomic.Pointer[outage]
}

type outage struct {
	err   error
	key   any // probing the key that failed reaches the node that failed
	since time.Duration
	asked atomic.Int64 // when a caller was last turned away
}

func newLink(c Client, cfg config) *link { return &link{config: cfg, client: c, epoch: time.Now()} }

func (l *link) now() time.Duration { return time.Since(l.epoch) }

// check returns the error of the present outage, if there is one.
func (l *link) check() error {
	o := l.outage.Load()
	if o == nil {
		return nil
	}
	o.asked.Store(int64(l.now()))
	return o.err
}

// send runs a script in the background, and calls done on another goroutine. An
// error is always an outage.
func (l *link) send(s *script, key, arg any, done func(reply any, err error)) {
	l.start(s, key, arg, l.timeout, func(reply any, err error) {
		if err != nil {
			o := &outage{err: err, key: key, since: l.now()}
			o.asked.Store(int64(o.since))
			if l.outage.CompareAndSwap(nil, o) {
				l.probeLater(o)
				defer l.log().Warn("redislimit: outage began", "key", key, "error", err)
			}
		}
		done(reply, err)
	})
}

func (l *link) probeLater(o *outage) {
	time.AfterFunc(probeEvery, func() {
		sent := l.now()
		if sent-time.Duration(o.asked.Load()) > forgetAfter {
			l.outage.Store(nil)
			return
		}
		l.start(probeScript, o.key, "", probePatience*l.timeout, func(_ any, err error) {
			now := l.now()
			if err != nil || now-sent > l.timeout {
				l.probeLater(o)
				return
			}
			l.outage.Store(nil)
			l.log().Info("redislimit: outage ended", "key", o.key, "lasted", now-o.since)
		})
	})
}

// A trip is one run of a script. It has a goroutine of its own, so that callers
// can leave a Client that ignores its context.
type trip struct {
	link     *link
	script   *script
	key, arg any
	done     func(any, error)
	watchdog *time.Timer
	ended    atomic.Bool
}

func (l *link) start(s *script, key, arg any, patience time.Duration, done func(any, error)) {
	t := &trip{link: l, script: s, key: key, arg: arg, done: done}
	t.watchdog = time.AfterFunc(patience, t.expire)
	go t.run()
}

var errGoexit = errors.New("the Client called runtime.Goexit")

func (t *trip) run() {
	ctx := lazyctx.WithTimeout(context.Background(), t.link.timeout)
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
			t.end("", nil) // the server is well, and the key holds a foreign value
		case ctx.Err() != nil:
			t.expire()
		default:
			t.end(nil, errUnavailable(err.Error()))
		}
		ctx.Cancel()
	}()
	reply, err = t.script.run(ctx, t.link.client, t.key, t.arg)
}

func (t *trip) expire() { t.end(nil, errUnavailable("no answer within "+t.link.timeout.String())) }

func (t *trip) end(reply any, err error) {
	if t.ended.CompareAndSwap(false, true) {
		t.done(reply, err)
	}
}

func isOutage(err error) bool { return errors.Is(err, sluice.ErrUnavailable) }

// A receipt tells those who asked for a change how the trip that carried it ended.
type receipt struct {
	done chan struct{}
	err  error
}

// pending returns the receipt in *r, which it makes if there is none.
func pending(r **receipt) *receipt {
	if *r == nil {
		*r = &receipt{done: make(chan struct{})}
	}
	return *r
}

// sign does nothing to a nil receipt.
func (r *receipt) sign(err error) {
	if r != nil {
		r.err = err
		close(r.done)
	}
}
