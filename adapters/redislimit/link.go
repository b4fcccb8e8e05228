package redislimit

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice"
)

// Invariant: the first trip to fail starts an outage, which has one probe under
// way or due for as long as it lasts. Other trips do not end it, since in a
// cluster they may have gone to another node.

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
	link  *link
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

// fail starts an outage, and reports whether there was none yet.
func (l *link) fail(key any, err error) bool {
	o := &outage{link: l, err: err, key: key, since: l.now()}
	o.asked.Store(int64(o.since))
	if !l.outage.CompareAndSwap(nil, o) {
		return false
	}
	time.AfterFunc(probeEvery, o.probe)
	return true
}

func (o *outage) probe() {
	l, now := o.link, o.link.now()
	if l.outage.Load() != o {
		return
	}
	if now-time.Duration(o.asked.Load()) > forgetAfter {
		l.outage.CompareAndSwap(o, nil)
		return
	}
	next := time.AfterFunc(probePatience*l.timeout, o.probe)
	defer func() { // the Client has returned, in whatever way
		if next.Stop() && l.outage.Load() == o {
			next.Reset(probeEvery)
		}
	}()
	l.newTrip(probeScript, o.key, "", now, o).run()
}

func (o *outage) receive(_ any, err error) {
	if l := o.link; err == nil && l.outage.CompareAndSwap(o, nil) {
		l.log().Info("redislimit: outage ended", "lasted", l.now()-o.since)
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
