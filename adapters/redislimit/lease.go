package redislimit

import "time"

// Invariant: while a Semaphore's lease lasts, the server's record of it is at
// least the weight that it holds. Each trip states that weight outright, and asks
// for more; only the reply to it raises the weight, and there is one trip at a
// time. So a trip may be lost or repeated, and the next one puts the record right.

const minPoll, maxPoll = 2 * time.Millisecond, 100 * time.Millisecond

// pollDelay is how long a waiting process rests, when the queue last moved so
// long ago and has so many processes ahead. The one at the front leaves freed
// weight idle for a small part of the time that it was held.
func pollDelay(still time.Duration, rivals int64) time.Duration {
	return min(min(max(still/16, minPoll), maxPoll)*time.Duration(rivals+1), maxPoll)
}

// leaseEnd is early by a tenth, for a late timer and for the work to stop.
func (s *Semaphore) leaseEnd(sent time.Duration) time.Duration { return sent + s.lease - s.lease/10 }

// stepLocked does whatever is due, and sets the timer for what comes next.
func (s *Semaphore) stepLocked(now time.Duration) {
	s.expireLocked(now)
	active := s.recorded > 0 || s.q.Front() != nil
	if !s.busy && (s.stale || active && now >= s.nextTrip) {
		s.sendLocked(now)
	}
	next := never
	if active && !s.busy {
		next = s.nextTrip
	}
	if s.recorded > 0 {
		next = min(next, s.leaseEnd(s.renewed))
	}
	if next != never {
		s.setTimerLocked(next - now)
	} else if s.timer != nil {
		s.timer.Stop()
	}
}

func (s *Semaphore) setTimerLocked(d time.Duration) {
	if s.timer != nil {
		s.timer.Reset(d)
		return
	}
	s.timer = time.AfterFunc(d, func() {
		s.q.Lock()
		defer s.unlock()
		s.stepLocked(s.now())
	})
}

func (s *Semaphore) expireLocked(now time.Duration) {
	if s.recorded > 0 && now >= s.leaseEnd(s.renewed) {
		s.revokeLocked("it was not renewed in time")
	}
}

func (s *Semaphore) revokeLocked(why string) {
	for p := range s.permits {
		p.lost = true
		s.revoked = append(s.revoked, p)
	}
	clear(s.permits)
	s.held, s.recorded, s.why = 0, 0, why
}

// A claim is what one trip carried.
type claim struct {
	sent      time.Duration
	held      int64
	asked     int64 // the weight of the waiters it listed
	releasing *receipt
}

// sendLocked does not wait for an outage to end, since a renewal cannot.
func (s *Semaphore) sendLocked(now time.Duration) {
	c := claim{sent: now, held: s.held, releasing: s.releasing}
	s.serial++
	buf := pack([]byte(s.id), s.serial, s.held, s.limit, micros(s.lease))
	waiters := 0
	for w := range s.q.All() {
		if c.asked+w.Value.n > s.limit || waiters == maxBatch {
			break
		}
		buf = pack(buf, w.Value.n)
		c.asked += w.Value.n
		waiters++
	}
	s.busy, s.claim, s.stale, s.releasing = true, c, false, nil
	s.send(semaphoreScript, s.key, string(buf), now, s)
}

func (s *Semaphore) receive(reply any, err error) {
	var recorded, rivals int64
	if err == nil {
		err = unpack(reply, s.key, "semaphore", &recorded, &rivals)
	}

	s.q.Lock()
	defer s.unlock()
	now, c := s.now(), s.claim
	s.busy = false
	c.releasing.sign(nil)
	s.expireLocked(now)
	if err == nil && now >= s.leaseEnd(c.sent) {
		err = errUnavailable("the answer took " + (now - c.sent).String() + ", too long for a lease of " + s.lease.String())
	}
	if err != nil {
		s.failLocked(now, err)
	} else {
		s.admitLocked(c, recorded, rivals, now)
	}
	s.stepLocked(now)
}

func (s *Semaphore) failLocked(now time.Duration, err error) {
	for w := range s.q.All() {
		s.q.Fail(w, now, err)
	}
	s.releasing.sign(nil)
	s.releasing, s.stale, s.blocked = nil, false, false
	s.nextTrip = now + min(probeEvery, s.lease/10)
}

// admitLocked hands the weight that the server added to the first waiters, who
// are those that c listed unless some have left.
func (s *Semaphore) admitLocked(c claim, recorded, rivals int64, now time.Duration) {
	if recorded < c.held {
		s.revokeLocked("the server no longer had it")
		s.stale = true
	}
	granted := max(recorded-c.held, 0)
	if granted > 0 || rivals != s.rivals || !s.blocked {
		s.moved = now
	}
	s.recorded, s.renewed, s.rivals = recorded, c.sent, rivals

	spare := granted
	for w := s.q.Front(); w != nil && w.Value.n <= spare; w = s.q.Front() {
		if p := w.Value; s.q.Grant(w, now) {
			s.permits[p] = struct{}{}
			s.held += p.n
			spare -= p.n
		}
	}

	waiting := s.q.Front() != nil
	s.blocked = waiting && granted < c.asked
	s.stale = s.stale || recorded > s.held || waiting && !s.blocked
	s.nextTrip = c.sent + s.lease/3
	if s.blocked {
		s.nextTrip = min(s.nextTrip, now+pollDelay(now-s.moved, rivals))
		s.trimLocked(now)
	}
}

// trimLocked applies the cap to callers who joined before the queue was blocked.
func (s *Semaphore) trimLocked(now time.Duration) {
	if !s.queueFull(s.q.Len() - 1) {
		return
	}
	kept := 0
	for w := range s.q.All() {
		if s.queueFull(kept) {
			s.q.Fail(w, now, errQueueFull(kept))
		} else {
			kept++
		}
	}
}
