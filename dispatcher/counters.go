package dispatcher

import "sync/atomic"

// Counters follows the progress of the stages that are given it with
// [WithCounters]. The zero value is ready. Do not copy one that is in use.
type Counters struct {
	taken, running, succeeded, failed, retried atomic.Int64
}

// Stats is a reading of [Counters]. An item that an abort cut short has neither
// succeeded nor failed.
type Stats struct {
	Taken     int64 // items taken from the input, not counting its errors
	Running   int64 // slots held now: in a task, at the gate or pacer, or in backoff
	Succeeded int64 // items whose task returned no error
	Failed    int64 // items that failed for good, those dropped or refused included
	Retried   int64 // attempts after an item's first
}

// Stats may be called at any time, from any goroutine. Running, Succeeded and
// Failed never add up to more than Taken.
func (c *Counters) Stats() Stats {
	// Read against the direction in which items move, so none is seen twice.
	s := Stats{Retried: c.retried.Load(), Failed: c.failed.Load(), Succeeded: c.succeeded.Load()}
	s.Running = c.running.Load()
	s.Taken = c.taken.Load()
	return s
}

// take, retry, finish and replace do nothing on a nil Counters.

func (c *Counters) take() {
	if c != nil {
		c.taken.Add(1)
		c.running.Add(1)
	}
}

func (c *Counters) retry() {
	if c != nil {
		c.retried.Add(1)
	}
}

func (c *Counters) finish(v verdict) {
	if c != nil {
		c.running.Add(-1)
		c.count(v)
	}
}

// replace is finish and take in one, for a slot that stays held.
func (c *Counters) replace(v verdict) {
	if c != nil {
		c.taken.Add(1)
		c.count(v)
	}
}

func (c *Counters) count(v verdict) {
	switch v {
	case succeeded:
		c.succeeded.Add(1)
	case failed, refused:
		c.failed.Add(1)
	}
}
