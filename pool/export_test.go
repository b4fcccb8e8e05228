package pool

// StopFastPath leaves it as a caller finds it while another holds the lock.
func (p *Pool[T]) StopFastPath() {
	p.lock()
	p.q.Unlock()
}

// StopExpiryTimers makes them as late as they are when a frozen process wakes.
func (p *Pool[T]) StopExpiryTimers() {
	p.lock()
	defer p.unlock()
	for r := range p.idle.enrolledLocked() {
		r.expiry.Stop()
	}
}
