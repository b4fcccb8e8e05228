package redislimit

import (
	"sync/atomic"
	"time"
)

// A link is a limiter's way to the server, and its clock.
type link struct {
	config
	client   Client
	epoch    time.Time
	answered atomic.Int64 // when a trip last succeeded
	outage   atomic.Pointer[outage]
}

func newLink(c Client, cfg config) *link { return &link{config: cfg, client: c, epoch: time.Now()} }

func (l *link) now() time.Duration { return time.Since(l.epoch) }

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
