package dispatcher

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
		e.feeding = false
		e.Unlock()
	}()
	if e.intake.Err() == nil {
		index := 0
		for item, err := range in(&e.intake) {
			if !e.take(input[T]{item, index}, err) {
				break
			}
			if index++; index == longRun {
				e.ctx.Done()
				e.intake.Done()
			}
		}
	}
	returned = true
}

// take accepts an element, even one that was being produced when a drain began.
// Then it waits for room, and reports whether to ask for another.
func (e *engine[T, R]) take(in input[T], err error) bool {
	if err != nil && !e.inputFailed(err) {
		return false
	}
	e.mu.Lock() // the source's context, asked below, tells of an abort
	if err != nil {
		e.out.passOn(in.index, err)
	} else {
		e.queue.push(in)
		e.occupyLocked()
	}
	for !e.canFeedLocked() {
		e.feeder.sleep(e)
	}
	more := !e.closed
	e.Unlock()
	return more && e.intake.Err() == nil
}
