package main

import (
	"fmt"
	"time"

	"github.com/sluice/sluice"
)

// An outage tells an API that is down from one that fails on some rows: it is
// the run of failed calls, whichever rows they were for, since the last result.
type outage struct {
	patience time.Duration

	failures int
	began    time.Time
	excused  time.Duration // its first Retry-After
}

// observe takes the outcome of a call and returns it, as an errGiveUp once the
// outage has outlasted both the patience and one row's attempts. The second
// condition keeps a job with minutes between calls from ending on two failures.
func (o *outage) observe(id int64, err error) error {
	if err == nil {
		o.failures = 0
		return nil
	}
	if !isTransient(err) {
		return err
	}
	if o.failures == 0 {
		o.began, o.excused = time.Now(), 0
	}
	if o.excused == 0 {
		o.excused, _ = sluice.RetryAfter(err)
	}
	o.failures++
	lasted := time.Since(o.began)
	if o.failures < attempts || lasted-o.excused < o.patience {
		return err
	}
	return fmt.Errorf("%w: every call has failed for %v (see -patience), the last for user %d: %w",
		errGiveUp, lasted.Round(100*time.Millisecond), id, err)
}
