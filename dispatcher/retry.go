package dispatcher

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice"
)

// A RetryPolicy says when a failed attempt is made again. The zero value allows
// three attempts, whatever the error.
type RetryPolicy struct {
	// Attempts is the most that an item gets, the first included. The default is 3.
	Attempts int

	// The backoff starts at Base and doubles with each retry, up to Max. A retry
	// waits a random time between half of the backoff and all of it, but never
	// less than the error's [sluice.RetryAfter], even if that is above Max.
	// The defaults are 100ms, and 30s or Base if that is longer.
	Base, Max time.Duration

	// If reports whether an error is worth another attempt; nil means that all
	// are. It is called from several goroutines at once, and is not asked about
	// a refusal by the gate or the pacer.
	If func(error) bool
}

func (p RetryPolicy) withDefaults() RetryPolicy {
	if p.Attempts < 0 || p.Base < 0 || p.Max < 0 {
		misuse("negative field in RetryPolicy{Attempts: %d, Base: %v, Max: %v}", p.Attempts, p.Base, p.Max)
	}
	p.Attempts = cmp.Or(p.Attempts, 3)
	p.Base = cmp.Or(p.Base, 100*time.Millisecond)
	p.Max = cmp.Or(p.Max, max(30*time.Second, p.Base))
	return p
}

// allows reports whether another attempt follows the n'th, which ended in v and err.
func (p *RetryPolicy) allows(n int, v verdict, err error) bool {
	switch {
	case n >= p.Attempts:
		return false
	case v == refused:
		return errors.Is(err, sluice.ErrOverloaded) || errors.Is(err, sluice.ErrUnavailable)
	default:
		return p.If == nil || p.If(err)
	}
}

// delay returns the wait after the n'th attempt, which ended in err.
func (p *RetryPolicy) delay(n int, err error) time.Duration {
	backoff := p.Max
	if p.Base <= p.Max>>(n-1) {
		backoff = p.Base << (n - 1)
	}
	asked, _ := sluice.RetryAfter(err)
	return max(backoff-rand.N(backoff/2+1), asked)
}
