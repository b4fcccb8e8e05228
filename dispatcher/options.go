package dispatcher

import (
	"context"
	"time"

	"github.com/sluice/sluice"
)

// An Option configures one stage, a [Map] or a [ForEach]. Of two of a kind the
// later wins, and a nil gate, pacer, function or Counters means none.
type Option func(*config)

type config struct {
	unordered bool
	window    int // 0: the default
	gate      sluice.Gate
	pacer     sluice.Pacer
	before    any // func(context.Context, T) error, for a T that only the stage knows
	timeout   time.Duration
	retry     RetryPolicy // with its defaults filled in, or zero
	onError   func(*ItemError) error
	drain     bool
	counters  *Counters
}

// WithUnordered makes [Map] yield results as their tasks finish, so that a slow
// task holds up no other. It does not apply to [ForEach], which panics.
func WithUnordered() Option {
	return func(c *config) { c.unordered = true }
}

// WithWindow bounds the items that [Map] has taken and not yet delivered. The
// default is 16 times the limit. Map goes beyond twice the limit only while the
// consumer waits for the oldest item; if that takes so long that the window
// fills, slots stand idle. Raise it if task times have a long tail, and the more
// so at a high limit, where the rare slow task comes more often.
//
// Map panics if n is below its limit. The option does not apply to [ForEach],
// which panics.
func WithWindow(n int) Option {
	if n < 1 {
		misuse("window %d is below 1", n)
	}
	return func(c *config) { c.window = n }
}

// WithGate makes each attempt enter g with weight 1, run under the context that
// g returns, and leave with its outcome. An item in backoff is outside the
// gate. Share a gate to put one bound on several streams.
func WithGate(g sluice.Gate) Option {
	return func(c *config) { c.gate = g }
}

// WithPacer makes each attempt wait for one token from p.
//
// If p has a method PauseFor(time.Duration), a task's error that carries a
// [sluice.RetryAfter] pauses it for that long, retried or not, so that every
// task holds back. An error that matches [sluice.ErrOverloaded] does not: it
// comes from a local limit, not from the far side.
func WithPacer(p sluice.Pacer) Option {
	return func(c *config) { c.pacer = p }
}

// WithBefore calls f ahead of each attempt, after the gate and the pacer and
// before the timeout starts. It is the place to wait for a per-key rate, or to
// pay a cost that depends on the item. An error from f fails the attempt.
//
// The stage panics if T is not the type of its items.
func WithBefore[T any](f func(context.Context, T) error) Option {
	return func(c *config) { c.before = f }
}

// WithTimeout ends the context of each attempt d after its task starts. The
// task keeps its slot until it returns. The default, 0, means no timeout, and a
// negative d panics.
func WithTimeout(d time.Duration) Option {
	if d < 0 {
		misuse("negative timeout %v", d)
	}
	return func(c *config) { c.timeout = d }
}

// WithRetry repeats failed attempts as p says. Without it an item has one
// attempt. It panics if a field of p is negative.
func WithRetry(p RetryPolicy) Option {
	p = p.withDefaults()
	return func(c *config) { c.retry = p }
}

// WithOnError lets f decide about each item of this stage that has failed for
// good. If f returns nil, the item is dropped and the stage goes on. Otherwise
// f's error takes the place of the ItemError.
//
// f is called from several goroutines at once. It never sees an error from the
// input, a refusal that ends the stage, or an item that an abort cut short.
func WithOnError(f func(*ItemError) error) Option {
	return func(c *config) { c.onError = f }
}

// WithDrainOnError makes the first failure, of a task or of the input, stop the
// intake and cancel nothing else. The items already taken finish, [Map] yields
// those that succeed, and all the failures come last, joined as one error. A
// cause that hits every running task is thus reported once for each. An item
// that [WithOnError] drops is not a failure.
func WithDrainOnError() Option {
	return func(c *config) { c.drain = true }
}

// WithCounters adds the stage's progress to c, which stages may share.
func WithCounters(c *Counters) Option {
	return func(cfg *config) { cfg.counters = c }
}
