package dispatcher

import (
	"context"
	"errors"
)

// This file decides what a failure does to a run. Each is recorded before its
// slot is freed, so that no further item is taken on the strength of that slot.

// settle deals with a job whose last attempt failed or was refused. It leaves
// in j.err what Map is to yield in the item's place, if anything.
func (e *engine[T, R]) settle(j *job[T, R], v verdict) {
	j.verdict = v
	if v == refused {
		e.refuse(j.err)
		j.err = nil
		return
	}
	failure := &ItemError{Index: j.index, Item: j.item, Err: j.err}
	j.err = failure
	if e.onError != nil {
		j.err = e.onError(failure)
	}
	e.escalate(j)
}

// escalate stops the run over j's error, unless that is to be yielded in place.
func (e *engine[T, R]) escalate(j *job[T, R]) {
	switch {
	case j.err == nil:
	case e.drain:
		e.stopIntake(j.err)
		j.err = nil
	case e.out == nil:
		e.failFast(j.err)
	}
}

// settleExited deals with a job whose goroutine called Goexit.
func (e *engine[T, R]) settleExited(j *job[T, R]) {
	switch {
	case e.isAborted():
		j.verdict = aborted
	case j.verdict == undecided:
		j.err = errTaskExited
		e.settle(j, failed)
	default: // WithOnError's function exited, so the item keeps its own error
		e.escalate(j)
	}
}

// inputFailed deals with an error from the input, and reports whether Map is to
// pass it on in place.
func (e *engine[T, R]) inputFailed(err error) (inPlace bool) {
	switch {
	case e.isAborted():
	case e.intake.Err() != nil && errors.Is(err, context.Canceled): // the echo of stopIntake
	case e.drain || e.out == nil:
		e.stopIntake(err)
	default:
		return true
	}
	return false
}

// stopIntake begins a drain, at the end of which err is reported.
func (e *engine[T, R]) stopIntake(err error) {
	e.Lock()
	e.closeLocked()
	if !e.failedFast {
		e.errs = append(e.errs, err)
	}
	e.Unlock()
	e.cancelIntake()
}

// refuse begins a drain over a refusal, unless an earlier refusal has.
func (e *engine[T, R]) refuse(err error) {
	e.Lock()
	first := !e.wasRefused
	e.wasRefused = true
	e.closeLocked()
	e.Unlock()
	if first {
		e.stopIntake(err)
	}
}

// failFast aborts the run, with err as the last error that counts.
func (e *engine[T, R]) failFast(err error) {
	e.Lock()
	if !e.failedFast {
		e.errs = append(e.errs, err)
	}
	e.failedFast = true
	e.closeLocked()
	e.Unlock()
	e.cancel()
}

// abort cancels the run. The first p that is not nil is raised at its end.
func (e *engine[T, R]) abort(p *PanicError) {
	e.cancel()
	e.Lock()
	e.closeLocked()
	if e.panicked == nil {
		e.panicked = p
	}
	e.Unlock()
	if e.out != nil { // a ForEach ends its pipeline, whoever's context it was given
		abortReader(e.parent, p)
	}
}

// isAborted reports whether the run has been cancelled. User code may notice
// the end of the caller's context before that has spread to ours.
func (e *engine[T, R]) isAborted() bool {
	if e.parent.Err() != nil {
		e.cancel()
	}
	return e.ctx.Err() != nil
}

// conclude raises the run's panic, or returns the error with which it ends.
// Every goroutine of the run must have been joined.
func (e *engine[T, R]) conclude() error {
	if e.panicked != nil {
		panic(e.panicked)
	}
	if err := e.parent.Err(); err != nil && !e.failedFast {
		e.errs = append(e.errs, err)
	}
	return join(e.errs)
}
