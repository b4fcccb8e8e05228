package dispatcher

// A job is an item in the hands of a worker. Only that worker touches it.
type job[T, R any] struct {
	input[T]
	admitted bool // it has passed the gate and the pacer once
	verdict  verdict
	result   R
	err      error
}

// outcome returns what Map is to say about a finished job.
func (j *job[T, R]) outcome() outcome[R] {
	switch {
	case j.verdict == succeeded:
		return outcome[R]{result: j.result, state: present}
	case j.verdict == failed && j.err != nil:
		return outcome[R]{err: j.err, state: present}
	default:
		return outcome[R]{state: omitted}
	}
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
		e.Lock()
		e.vacateLocked(&j)
	}
	// One turn at the lock hands a job in and fetches the next.
	for e.fetchLocked(&j) {
		e.Unlock()
		e.perform(&j)
		e.keepSlot(&j)
		e.Lock()
		e.vacateLocked(&j)
	}
	e.Unlock()
	returned = true
}

// fetchLocked waits for an item and makes j its job. It reports false if the
// worker is no longer needed.
func (e *engine[T, R]) fetchLocked(j *job[T, R]) bool {
	*j = job[T, R]{} // an idle worker must not keep its last item alive
	for {
		switch {
		case e.queue.len > 0:
			j.input = e.queue.pop()
			return true
		case e.startableLocked() > 0 && e.slice.take(&j.input):
			e.occupyLocked()
			return true
		case e.exhaustedLocked() || e.idle == maxIdle:
			return false
		}
		e.idle++
		e.workers.Wait()
		e.waking--
	}
}

// keepSlot is the fast path of a ForEach over a slice. Unless the stage is
// guarded, handing in one job and fetching the next would change nothing under
// the lock, so the worker goes straight on. The last job is left in j.
func (e *engine[T, R]) keepSlot(j *job[T, R]) {
	if len(e.slice.items) == 0 || e.out != nil || e.guarded {
		return
	}
	for j.verdict != aborted && e.slice.take(&j.input) {
		e.counters.replace(j.verdict)
		j.verdict = undecided
		e.perform(j)
	}
}
