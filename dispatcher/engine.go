package dispatcher

import (
	"context"
	"sync"

	"github.com/sluice/sluice/internal/lazyctx"
)

// This file schedules one run of a Map or a ForEach. A feeder ranges over the
// input and queues its items (feeder.go), workers perform them (worker.go), and
// in a Map the consumer takes their outcomes from the outbox (order.go). A slice
// needs no feeder: the workers read it through a cursor.
//
// Invariant: an item holds a slot from when it is taken until its worker hands
// it in, and no item is asked for unless there is room for it. The feeder waits
// for an item without the lock, but nobody else uses room up, so the slot is
// still free when the item comes.
//
// Nobody is woken by hand: whoever changes the state calls Unlock, which wakes
// those who can now go on. The conditions wait through Unlock, too.

const (
	// maxWaking bounds the workers on their way to an item. Each that arrives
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

	// longRun is the length at which a run arms its lazy contexts, by asking for
	// Done. That takes time once, but until then each call of Err is passed on
	// through every later stage, and all of the caller's contexts.
	longRun = 64
)

type input[T any] struct {
	item  T
	index int
}

type engine[T, R any] struct {
	stage[T, R]

	parent     context.Context  // the caller's
	ctx        *lazyctx.Context // the tasks': an abort ends it
	intake     link             // the source's, if there is a feeder: a drain ends it too
	goroutines sync.WaitGroup

	slice cursor[T] // empty if there is a feeder

	mu         sync.Mutex
	queue      ring[input[T]] // items from the feeder that no worker has yet
	out        *outbox[R]     // nil in a ForEach
	busy       int            // slots held
	unadmitted int            // items that have yet to pass the gate and the pacer once
	waking     int            // workers started or signalled, and not yet at the lock
	idle       int            // workers waiting for a signal
	closed     bool           // ask the input for nothing more
	aborted    bool           // deliver nothing more
	feeding    bool           // there is a feeder, and it has yet to unwind the input

	// How the run ends: see failure.go.
	failedFast, wasRefused bool
	errs                   []error
	panicked               *PanicError

	feeder, consumer sleeper
	workers          sync.Cond
}

// A sleeper is where one goroutine waits.
type sleeper struct {
	asleep bool
	cond   *sync.Cond // made on demand, which keeps a short run cheap
}

func (s *sleeper) sleep(l sync.Locker) {
	if s.cond == nil {
		s.cond = sync.NewCond(l)
	}
	s.asleep = true
	s.cond.Wait()
}

func newEngine[T, R any](ctx context.Context, in Stream[T], s stage[T, R], out *outbox[R]) *engine[T, R] {
	e := &engine[T, R]{stage: s, parent: ctx, ctx: lazyctx.WithCancel(ctx), out: out}
	e.workers.L = e
	if e.feeding = !e.slice.load(in); e.feeding {
		e.intake = link{lazyctx.WithCancel(ctx), e}
	} else if e.slice.left() >= longRun {
		e.ctx.Done()
	}
	return e
}

// cancel ends the contexts of the tasks and of the source.
func (e *engine[T, R]) cancel() {
	e.ctx.Cancel()
	e.cancelIntake()
}

func (e *engine[T, R]) cancelIntake() {
	if ctx, ok := e.intake.Context.(*lazyctx.Context); ok {
		ctx.Cancel()
	}
}

// Lock takes the lock, and notes an abort. The context is asked first, since the
// answer may come from the caller's own code.
func (e *engine[T, R]) Lock() {
	aborted := e.ctx.Err() != nil
	e.mu.Lock()
	if aborted {
		e.aborted = true
		e.closeLocked()
	}
}

// Unlock drops the lock and then wakes whoever can go on, so that none of them
// wakes only to block on it.
func (e *engine[T, R]) Unlock() {
	// The consumer comes first, since the room depends on whether it waits.
	consumer := e.consumer.asleep && e.canDeliverLocked()
	if consumer {
		e.consumer.asleep = false
	}
	feeder := e.feeder.asleep && e.worthFeedingLocked()
	if feeder {
		e.feeder.asleep = false
	}
	call := e.callWorkersLocked()
	e.mu.Unlock()

	switch call {
	case newWorker:
		e.goroutines.Add(1)
		go e.work(nil)
	case oneIdle:
		e.workers.Signal()
	case allIdle:
		e.workers.Broadcast()
	}
	if feeder {
		e.feeder.cond.Signal()
	}
	if consumer {
		e.consumer.cond.Signal()
	}
}

type workerCall uint8

const (
	nobody workerCall = iota
	newWorker
	oneIdle
	allIdle // to do what is left, and exit
)

// callWorkersLocked decides which workers to wake, and counts them as waking.
func (e *engine[T, R]) callWorkersLocked() workerCall {
	switch {
	case e.idle > 0 && e.exhaustedLocked():
		e.waking += e.idle
		e.idle = 0
		return allIdle
	case e.waking >= maxWaking || e.waking >= e.startableLocked():
		return nobody
	case e.idle > 0:
		e.waking++
		e.idle--
		return oneIdle
	default:
		e.waking++
		return newWorker
	}
}

// roomLocked returns how many more items may be taken, which may be negative.
func (e *engine[T, R]) roomLocked() int {
	room := min(e.limit-e.busy, maxQueued-e.queue.len, maxUnadmitted-e.unadmitted)
	if e.out != nil {
		room = min(room, e.out.room(e.consumer.asleep))
	}
	return room
}

// startableLocked returns how many items workers could start now.
func (e *engine[T, R]) startableLocked() int {
	if left := e.slice.left(); left > 0 {
		return min(left, e.roomLocked())
	}
	return e.queue.len
}

// exhaustedLocked reports whether the last item has been taken.
func (e *engine[T, R]) exhaustedLocked() bool { return !e.feeding && e.slice.left() == 0 }

// canFeedLocked reports whether the feeder has room for an item, or is to stop.
func (e *engine[T, R]) canFeedLocked() bool { return e.closed || e.roomLocked() > 0 }

// worthFeedingLocked reports whether to wake the feeder. Until the queue is down
// to the size of the room, workers have enough to start, and each that starts
// an item asks again. Waking it for every slot would cost a switch an item.
func (e *engine[T, R]) worthFeedingLocked() bool {
	return e.closed || e.roomLocked() >= max(e.queue.len, 1)
}

// canDeliverLocked reports whether the consumer has an outcome, or is at the end.
func (e *engine[T, R]) canDeliverLocked() bool {
	return e.out.ready() || e.out.undelivered == 0 && e.exhaustedLocked()
}

// closeLocked ends the intake.
func (e *engine[T, R]) closeLocked() {
	e.closed = true
	e.slice.close()
}

// occupyLocked gives a slot to an item that has just been taken.
func (e *engine[T, R]) occupyLocked() {
	e.busy++
	if e.guarded {
		e.unadmitted++
	}
	if e.out != nil {
		e.out.expect()
	}
	e.counters.take()
}

// admit notes that j has passed the gate and the pacer for the first time.
func (e *engine[T, R]) admit(j *job[T, R]) {
	j.admitted = true
	e.Lock()
	e.unadmitted--
	e.Unlock()
}

// vacateLocked frees j's slot and posts its outcome.
func (e *engine[T, R]) vacateLocked(j *job[T, R]) {
	e.busy--
	if e.guarded && !j.admitted {
		e.unadmitted--
	}
	if e.out != nil {
		e.out.put(j.index, j.outcome())
	}
	e.counters.finish(j.verdict)
}
