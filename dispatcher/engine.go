package dispatcher

import (
	"context"
	"sync"
)

// This file schedules one run of a Map or a ForEach. A feeder ranges over the
// input and queues its items, workers perform them, and in a Map the consumer
// takes their outcomes from the outbox.
//
// Invariant: an item holds a slot from when it is queued until its worker hands
// it in, and the feeder asks for an item only while there is room for it. Only
// the feeder uses room up, so the room is still there when the item comes.
//
// Nobody is woken by hand: whoever changes the state calls Unlock, which wakes
// those who can now go on.

const (
	// maxWaking bounds the workers on their way to the queue. Each that arrives
	// sends for another if items are left, so slow tasks soon all run, while
	// quick ones are done by the few workers who are already awake. With only
	// one on its way, short tasks would leave cores idle.
	maxWaking = 2

	// maxQueued keeps a fast source from outrunning the start of workers.
	maxQueued = 256

	// maxUnadmitted bounds the items that wait for their first pass of the gate
	// and the pacer.
	maxUnadmitted = 32

	// maxIdle bounds the workers that a long-lived stream keeps after a burst.
	maxIdle = 1024
)

type input[T any] struct {
	item  T
	index int
}

type engine[T, R any] struct {
	stage[T, R]

	parent       context.Context // the caller's
	ctx          context.Context // the tasks': an abort ends it
	intake       context.Context // the source's: a drain ends it too
	cancel       context.CancelFunc
	cancelIntake context.CancelFunc // nil if only the feeder itself can begin a drain
	goroutines   sync.WaitGroup

	mu         sync.Mutex
	queue      ring[input[T]] // items that no worker has yet
	out        *outbox[R]     // nil in a ForEach
	taken      int            // elements, the input's errors included
	busy       int            // slots held
	unadmitted int
	waking     int
	idle       int
	closed     bool // ask the input for nothing more
	fed        bool // the input has been unwound

	feeder, consumer sleeper
	workers          sync.Cond

	// How the run ends: see failure.go.
	errs                   []error
	failedFast, wasRefused bool
	panicked               *PanicError
}

// A sleeper is where one goroutine waits.
type sleeper struct {
	asleep bool
	cond   sync.Cond
}

func (s *sleeper) sleep() {
	s.asleep = true
	s.cond.Wait()
}

func newEngine[T, R any](ctx context.Context, s stage[T, R], out *outbox[R]) *engine[T, R] {
	e := &engine[T, R]{stage: s, parent: ctx, out: out}
	e.feeder.cond.L, e.consumer.cond.L, e.workers.L = e, e, e
	e.ctx, e.cancel = context.WithCancel(ctx)
	e.intake = e.ctx
	if s.drain || s.guarded {
		e.intake, e.cancelIntake = context.WithCancel(e.ctx)
	}
	return e
}

// Lock takes the lock.
func (e *engine[T, R]) Lock() { e.mu.Lock() }

// Unlock drops the lock and then wakes whoever can go on.
func (e *engine[T, R]) Unlock() {
	consumer := e.consumer.asleep && e.canDeliverLocked()
	if consumer {
		e.consumer.asleep = false
	}
	feeder := e.feeder.asleep && e.canFeedLocked()
	if feeder {
		e.feeder.asleep = false
	}
	worker := e.waking < min(e.queue.len, maxWaking)
	reuse := e.idle > 0
	if worker {
		e.waking++
		if reuse {
			e.idle--
		}
	}
	e.mu.Unlock()

	switch {
	case worker && reuse:
		e.workers.Signal()
	case worker:
		e.goroutines.Add(1)
		go e.work(nil)
	}
	if feeder {
		e.feeder.cond.Signal()
	}
	if consumer {
		e.consumer.cond.Signal()
	}
}

// canFeedLocked reports whether the feeder has room for an item, or is to stop.
func (e *engine[T, R]) canFeedLocked() bool {
	return e.closed ||
		e.busy < e.limit && e.queue.len < maxQueued && e.unadmitted < maxUnadmitted &&
			(e.out == nil || e.out.hasRoom(e.consumer.asleep))
}

// canDeliverLocked reports whether the consumer has an outcome, or is at the end.
func (e *engine[T, R]) canDeliverLocked() bool {
	return e.out.ready() || e.fed && e.out.undelivered == 0
}

// feed ranges over the input, and returns or exits once that has been unwound.
func (e *engine[T, R]) feed(in Stream[T]) {
	returned := false
	defer func() {
		if p := asPanicError(recover()); p != nil {
			e.abort(p)
		} else if !returned {
			e.stopIntake(errSourceExited)
		}
		e.Lock()
		e.fed = true
		e.waking += e.idle
		e.idle = 0
		e.Unlock()
		e.workers.Broadcast()
	}()
	if e.ctx.Err() == nil {
		in(e.intake)(e.take)
	}
	returned = true
}

// take is the input's yield. It returns once there is room for another item.
// An item that was being produced when a drain began is still taken.
func (e *engine[T, R]) take(item T, err error) bool {
	if err != nil && !e.inputFailed(err) {
		return false
	}
	if err == nil && e.counters != nil {
		e.counters.take()
	}
	e.Lock()
	if err != nil {
		e.out.passOn(e.taken, err)
	} else {
		e.queue.push(input[T]{item, e.taken})
		e.busy++
		if e.guarded {
			e.unadmitted++
		}
		if e.out != nil {
			e.out.expect()
		}
	}
	e.taken++
	for !e.canFeedLocked() {
		e.feeder.sleep()
	}
	more := !e.closed
	e.Unlock()
	return more && e.ctx.Err() == nil
}

// admit notes that j has passed the gate and the pacer for the first time.
func (e *engine[T, R]) admit(j *job[T, R]) {
	j.admitted = true
	e.Lock()
	e.unadmitted--
	e.Unlock()
}

// work is a worker's goroutine. If user code ends it, by a panic or by Goexit,
// another takes over and is given the job as its orphan.
func (e *engine[T, R]) work(orphan *job[T, R]) {
	var j job[T, R]
	returned := false
	defer func() {
		if returned {
			e.goroutines.Done()
			return
		}
		if p := asPanicError(recover()); p != nil {
			e.abort(p)
		}
		orphan := j
		go e.work(&orphan)
	}()
	if orphan == nil {
		e.Lock()
		e.waking--
	} else {
		j, *orphan = *orphan, j
		e.settleExited(&j)
		e.handInAndLock(&j)
	}
	for e.awaitItemLocked() {
		j.input = e.queue.pop()
		e.Unlock()
		e.perform(&j)
		e.handInAndLock(&j)
	}
	e.Unlock()
	returned = true
}

// awaitItemLocked reports whether there is an item for the worker. If not, it is
// no longer needed.
func (e *engine[T, R]) awaitItemLocked() bool {
	for e.queue.len == 0 {
		if e.fed || e.idle == maxIdle {
			return false
		}
		e.idle++
		e.workers.Wait()
		e.waking--
	}
	return true
}

// handInAndLock frees j's slot, posts its outcome and clears it. It returns with
// the lock, so that a busy worker locks once for each item.
func (e *engine[T, R]) handInAndLock(j *job[T, R]) {
	if e.counters != nil {
		e.counters.finish(j.verdict)
	}
	e.Lock()
	e.busy--
	if e.guarded && !j.admitted {
		e.unadmitted--
	}
	switch {
	case e.out == nil:
	case j.verdict == succeeded:
		e.out.put(j.index, outcome[R]{result: j.result, state: present})
	case j.verdict == failed && j.err != nil:
		e.out.put(j.index, outcome[R]{err: j.err, state: present})
	default:
		e.out.put(j.index, outcome[R]{state: omitted})
	}
	*j = job[T, R]{}
}

// deliver yields outcomes until they run out or the run is aborted. It reports
// whether the consumer wants more.
func (e *engine[T, R]) deliver(yield func(R, error) bool) bool {
	e.Lock()
	for {
		for !e.canDeliverLocked() {
			e.consumer.sleep()
		}
		if e.out.undelivered == 0 {
			e.Unlock()
			return true
		}
		out := e.out.pop()
		e.Unlock()
		if e.ctx.Err() != nil {
			return true
		}
		if out.state == present && !yield(out.result, out.err) {
			return false
		}
		e.Lock()
		e.out.undelivered--
	}
}
