package httplimit

import (
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/sluice/sluice"
)

// An Option configures [Limit], [Throttle] or [Transport]. Each of them panics
// if it is given an option that is meant for another.
type Option struct {
	name string
	set  func(*config)
}

type config struct {
	maxWait time.Duration
	refusal refusal
	gate    sluice.Gate
	pacer   sluice.Pacer
}

func configure(caller string, opts []Option, allowed ...string) config {
	c := config{maxWait: 5 * time.Second}
	for _, opt := range opts {
		if opt.set == nil {
			continue
		}
		if !slices.Contains(allowed, opt.name) {
			panic(fmt.Sprintf("httplimit: %s does not apply to %s", opt.name, caller))
		}
		opt.set(&c)
	}
	return c
}

// WithMaxWait has [Limit] refuse a request that has waited at the gate for d.
// It puts no bound on the handler. The default is 5 seconds, and the gate's own
// bounds apply as well. It panics if d is negative.
//
// If d is 0, a request that finds no room is refused. Only a
// semaphore.Weighted can tell without waiting, so with any other gate Limit
// panics.
func WithMaxWait(d time.Duration) Option {
	if d < 0 {
		panic(fmt.Sprintf("httplimit: negative maximum wait: %v", d))
	}
	return Option{"WithMaxWait", func(c *config) { c.maxWait = d }}
}

// WithRefusal has [Limit] or [Throttle] call f for each request that it refuses,
// to log it, count it or write a body of your own. The text of err is meant for
// you, and not for the client.
//
// Retry-After is already set when f runs. The response has the given status
// unless f writes another. If f writes nothing, the client gets the default
// response, which is the name of the status in plain text.
func WithRefusal(f func(w http.ResponseWriter, r *http.Request, status int, err error)) Option {
	return Option{"WithRefusal", func(c *config) { c.refusal = f }}
}

// WithGate has [Transport] hold a weight of 1 in g for each request under way.
// By default, or if g is nil, their number has no bound.
func WithGate(g sluice.Gate) Option {
	return Option{"WithGate", func(c *config) { c.gate = g }}
}

// WithPacer has [Transport] spend one token of p on each request. By default, or
// if p is nil, their rate has no bound.
func WithPacer(p sluice.Pacer) Option {
	return Option{"WithPacer", func(c *config) { c.pacer = p }}
}
