package main

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/dispatcher"
)

const (
	attempts  = 6                      // at a row in one pass, and at saving a chunk
	chunkSize = 200                    // results saved in one transaction
	chunkWait = 500 * time.Millisecond // before a chunk that is not full is saved
	savers    = 2                      // chunks being saved at once
)

// A job sends the pending users of a table to an API.
type job struct {
	limits
	users   *table
	api     *api
	limit   int
	timeout time.Duration

	calls  dispatcher.Counters
	gaveUp atomic.Bool
}

// pass goes through the pending rows once. Closing stop drains it: rows that
// were taken are still sent and saved. Cancelling ctx aborts it.
func (j *job) pass(ctx context.Context, stop <-chan struct{}) error {
	users := dispatcher.Until(j.users.pending, stop)

	results := dispatcher.Map(users, j.limit, j.api.send,
		dispatcher.WithGate(j.gate),
		dispatcher.WithPacer(j.pacer),
		dispatcher.WithTimeout(j.timeout),
		dispatcher.WithRetry(dispatcher.RetryPolicy{Attempts: attempts, If: isTransient}),
		dispatcher.WithOnError(j.onError),
		dispatcher.WithDrainOnError(), // whatever ends the job, finished calls are saved
		dispatcher.WithUnordered(),    // a slow row holds up no other
		dispatcher.WithCounters(&j.calls))

	chunks := dispatcher.Batch(results, chunkSize, chunkWait)

	return dispatcher.ForEach(ctx, chunks, savers, j.users.save,
		dispatcher.WithTimeout(dbTimeout),
		dispatcher.WithRetry(dispatcher.RetryPolicy{Attempts: attempts, Base: 500 * time.Millisecond}))
}

// onError skips a row that has used up its attempts: it stays pending, and
// blocks no other. Any other error ends the job, and since every call under way
// is likely to meet it, only the first is reported.
func (j *job) onError(e *dispatcher.ItemError) error {
	if isTransient(e.Err) || j.gaveUp.Swap(true) {
		return nil
	}
	return e.Err
}

// run makes passes until one skips no row. That cannot go on for ever: once
// only failing rows are left, the API's patience runs out.
func (j *job) run(ctx context.Context, stop <-chan struct{}) error {
	for {
		skipped := j.calls.Stats().Failed
		if err := j.pass(ctx, stop); err != nil || j.calls.Stats().Failed == skipped {
			return err
		}
	}
}
