package dispatcher

import (
	"context"
	"errors"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/internal/lazyctx"
)

// errNoReturn is what a gate is told of an attempt that did not return.
var errNoReturn = errors.New("dispatcher: the task panicked or called runtime.Goexit")

// A verdict says how an attempt ended, and in the end how its item did.
type verdict uint8

const (
	undecided verdict = iota
	succeeded
	failed  // the task or WithBefore gave an error
	refused // the gate or the pacer did
	aborted // the run was cancelled, so the error says nothing about the item
)

// perform makes attempts at j until one is final, and settles it.
func (e *engine[T, R]) perform(j *job[T, R]) {
	for n := 1; e.ctx.Err() == nil; n++ {
		v := e.attempt(j)
		if v == succeeded {
			j.verdict = v
			return
		}
		if e.isAborted() {
			break
		}
		if !e.retry.allows(n, v, j.err) {
			e.settle(j, v)
			return
		}
		if sleep(e.ctx, e.retry.delay(n, j.err)) {
			e.counters.retry()
		}
	}
	j.verdict = aborted
}

// attempt passes the gate, if there is one, and holds it while the rest runs.
func (e *engine[T, R]) attempt(j *job[T, R]) verdict {
	if e.gate == nil {
		return e.attemptInside(e.ctx, j)
	}
	inner, leave, err := e.gate.Enter(e.ctx, 1)
	if err != nil {
		j.err = err
		return refused
	}
	j.err = errNoReturn
	defer func() { leave(j.err) }()
	return e.attemptInside(inner, j)
}

func (e *engine[T, R]) attemptInside(ctx context.Context, j *job[T, R]) verdict {
	if e.pacer != nil {
		if err := e.pacer.WaitN(ctx, 1); err != nil {
			j.err = err
			if ctx.Err() != nil {
				j.err = context.Cause(ctx) // a gate that withdraws its permit says why
			}
			return refused
		}
	}
	if e.guarded && !j.admitted {
		e.admit(j)
	}
	if e.prepare != nil {
		if err := e.prepare(ctx, j.item); err != nil {
			j.err = err
			return failed
		}
	}
	if e.timeout == 0 {
		j.result, j.err = e.task(ctx, j.item)
	} else {
		j.result, j.err = e.timedTask(ctx, j.item)
	}
	if j.err == nil {
		return succeeded
	}
	// This comes before the gate is left, so that the next one in meets the pause.
	passOnDelay(e.pacer, j.err)
	return failed
}

func (e *engine[T, R]) timedTask(ctx context.Context, item T) (R, error) {
	timed := lazyctx.WithTimeout(ctx, e.timeout)
	defer timed.Cancel()
	return e.task(timed, item)
}

// passOnDelay pauses p if the far side asked for that in err.
func passOnDelay(p sluice.Pacer, err error) {
	pauser, ok := p.(interface{ PauseFor(time.Duration) })
	if !ok {
		return
	}
	if d, _ := sluice.RetryAfter(err); d > 0 && !errors.Is(err, sluice.ErrOverloaded) {
		pauser.PauseFor(d)
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	_, ok := receive(ctx, timer.C)
	return ok
}
