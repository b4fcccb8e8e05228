package main

// This file ends a drain early. By itself a drain sends every row that it has
// taken, and behind a slow -rate or a Retry-After that can take an hour. But a
// row that was not sent is still pending, so only calls need be waited for.
//
// Invariant: a call holds 1 of job.unsaved from its start until it has failed or
// its result is saved. Asking for all of it keeps new calls out, since a
// semaphore serves in order, and once that is granted an abort loses nothing.

import (
	"context"
	"errors"
	"math"
)

const allUnsaved = math.MaxInt32

// run sends rows until none is left, drain ends or the job gives up. Then it lets
// the calls under way finish and saves their results, unless abort ends too.
func (j *job) run(abort, drain context.Context) error {
	drain, j.giveUp = context.WithCancelCause(drain)
	defer j.giveUp(nil)
	ctx, cancel := context.WithCancel(abort)
	defer cancel()
	defer context.AfterFunc(drain, func() {
		_ = j.unsaved.Acquire(ctx, allUnsaved) // fails only if ctx has ended already
		cancel()
	})()

	err := j.passes(ctx, drain.Done())
	if errors.Is(err, context.Canceled) && abort.Err() == nil {
		err = nil
	}
	if cause := context.Cause(drain); errors.Is(cause, errGiveUp) {
		return errors.Join(cause, err)
	}
	return err
}

// passes goes through the table until no row is dropped. That cannot go on for
// ever: once only failing rows are left, the API's patience runs out.
func (j *job) passes(ctx context.Context, stop <-chan struct{}) error {
	for {
		dropped := j.calls.Stats().Failed
		if err := j.pass(ctx, stop); err != nil || j.calls.Stats().Failed == dropped {
			return err
		}
	}
}

func (j *job) send(ctx context.Context, u user) (result, error) {
	if err := j.unsaved.Acquire(ctx, 1); err != nil {
		return result{}, err
	}
	r, err := j.api.send(ctx, u)
	if err != nil {
		j.unsaved.Release(1)
	}
	return r, err
}

func (j *job) save(ctx context.Context, chunk []result) error {
	err := j.users.save(ctx, chunk)
	if err == nil {
		j.unsaved.Release(int64(len(chunk)))
	}
	return err
}
