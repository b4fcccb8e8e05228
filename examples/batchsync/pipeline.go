package main

import (
	"context"
	"time"

	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/semaphore"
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

	calls   dispatcher.Counters
	unsaved *semaphore.Weighted // see run.go
	giveUp  context.CancelCauseFunc
}

// pass goes through the pending rows once. Closing stop drains it: no more rows
// are taken, and results are still saved. Cancelling ctx aborts it.
func (j *job) pass(ctx context.Context, stop <-chan struct{}) error {
	users := dispatcher.Until(j.users.pending, stop)

	results := dispatcher.Map(users, j.limit, j.send,
		dispatcher.WithGate(j.gate),
		dispatcher.WithPacer(j.pacer),
		dispatcher.WithTimeout(j.timeout),
		dispatcher.WithRetry(dispatcher.RetryPolicy{Attempts: attempts, If: isTransient}),
		dispatcher.WithOnError(j.onError),
		dispatcher.WithUnordered(), // a slow row holds up no other
		dispatcher.WithCounters(&j.calls))

	chunks := dispatcher.Batch(results, chunkSize, chunkWait)

	return dispatcher.ForEach(ctx, chunks, savers, j.save,
		dispatcher.WithTimeout(dbTimeout),
		dispatcher.WithRetry(dispatcher.RetryPolicy{Attempts: attempts, Base: 500 * time.Millisecond}),
		dispatcher.WithOnError(func(e *dispatcher.ItemError) error { return e.Err })) // the chunk's number tells nothing
}

// onError drops a row that got no result: it stays pending, and blocks no other.
// An error that no retry can mend also stops the job.
func (j *job) onError(e *dispatcher.ItemError) error {
	if !isTransient(e.Err) {
		j.giveUp(e.Err)
	}
	return nil
}
