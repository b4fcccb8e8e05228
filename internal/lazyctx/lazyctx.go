// Package lazyctx gives hooks and tasks a deadline that costs almost nothing
// unless they wait on it.
//
// context.WithTimeout starts a timer and registers with its parent, which takes
// longer than many hooks do. A [Context] only notes the deadline, and makes the
// real context when somebody asks for Done.
package lazyctx

import (
	"context"
	"sync"
	"time"
)

// A Context behaves as the result of context.WithTimeout does.
//
// Invariant: once it is armed, every answer comes from the real context, and it
// reports no error without arming first. So Err and Done always agree.
type Context struct {
	parent  context.Context
	base    time.Time
	timeout time.Duration // from base

	mu        sync.Mutex
	cancelled bool
	armed     context.Context
	disarm    context.CancelFunc
}

// WithTimeout returns a context that ends with parent, after d, or on Cancel.
func WithTimeout(parent context.Context, d time.Duration) *Context {
	return &Context{parent: parent, base: time.Now(), timeout: d}
}

// Cancel ends the context and frees its timer, if it has one. To learn whether
// the deadline had passed, ask Err first.
func (c *Context) Cancel() {
	c.mu.Lock()
	c.cancelled = true
	disarm := c.disarm
	c.mu.Unlock()
	if disarm != nil {
		disarm()
	}
}

// Deadline returns the earlier of its own deadline and its parent's.
func (c *Context) Deadline() (time.Time, bool) {
	own := c.base.Add(c.timeout)
	if d, ok := c.parent.Deadline(); ok && d.Before(own) {
		return d, true
	}
	return own, true
}

// Done arms the context.
func (c *Context) Done() <-chan struct{} { return c.arm().Done() }

// Err arms the context only if it has ended.
func (c *Context) Err() error {
	c.mu.Lock()
	lazy := c.armed == nil && !c.cancelled
	c.mu.Unlock()
	if lazy && c.inTime() {
		return nil
	}
	return c.arm().Err()
}

// Value asks the real context if there is one, since that is how context.Cause
// and derived contexts find it.
func (c *Context) Value(key any) any {
	c.mu.Lock()
	from := c.armed
	c.mu.Unlock()
	if from == nil {
		from = c.parent
	}
	return from.Value(key)
}

func (c *Context) inTime() bool { return c.parent.Err() == nil && time.Since(c.base) < c.timeout }

func (c *Context) arm() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.armed != nil:
	case c.cancelled: // whatever has happened to the parent and the clock since
		c.armed, c.disarm = context.WithCancel(context.WithoutCancel(c.parent))
		c.disarm()
	default:
		c.armed, c.disarm = context.WithDeadline(c.parent, c.base.Add(c.timeout))
	}
	return c.armed
}
