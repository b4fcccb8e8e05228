package redislimit

import (
	"time"

	"github.com/sluice/sluice/tokenbucket"
)

// This file is a line's round trip: the request that bucket.lua reads, and the
// sharing out of its reply.

// A batch is what one trip carried.
type batch struct {
	sent     time.Duration
	last     uint64 // the serial of its last caller
	pauses   uint64
	resuming *receipt
}

// sendLocked starts a trip, if there is none under way and something to send.
func (l *line) sendLocked(now time.Duration) {
	if l.unsent <= now {
		l.unsent = 0
	}
	if l.busy || l.q.Front() == nil && l.unsent == 0 && l.resuming == nil {
		return
	}
	if err := l.check(l.key); err != nil {
		l.failLocked(now, err)
		return
	}
	l.batch = batch{sent: now, pauses: l.pauses, resuming: l.resuming}
	l.busy, l.resuming = true, nil
	l.send(bucketScript, l.key, l.encodeLocked(&l.batch), now, l)
}

// encodeLocked puts the first callers in b, and returns the script's argument.
func (l *line) encodeLocked(b *batch) string {
	const headSize = 6 * 8
	buf := make([]byte, headSize, 128)
	late := l.blocked || b.sent < l.lapsesAt
	var n, count int64 // of the present run
	callers := 0
	for w := range l.q.All() {
		r := &w.Value
		b.last, late = r.serial, late && r.waits
		if r.n > 0 && r.n <= l.burst { // the rest need only the balance
			step := int64(1)
			if r.waits {
				step = -1
			}
			if count != 0 && (r.n != n || count*step < 0) {
				buf, count = pack(buf, n, count), 0
			}
			n, count = r.n, count+step
		}
		if callers++; callers == maxBatch {
			break
		}
	}
	if count != 0 {
		buf = pack(buf, n, count)
	}

	var credit, resume int64
	if late {
		credit = micros(maxLateness)
	}
	if b.resuming != nil {
		resume = 1
	}
	pack(buf[:0], l.gain, l.per, l.burst, credit, resume, micros(max(l.unsent-b.sent, 0)))
	return string(buf)
}

func (l *line) receive(reply any, err error) {
	var taken int64
	var left balance
	if err == nil {
		err = unpack(reply, l.key, "bucket", &taken, &left.tokens, &left.part, &left.pause)
	}

	l.q.Lock()
	defer l.q.Unlock()
	now, b := l.now(), l.batch
	l.busy = false
	b.resuming.sign(err)
	if err != nil {
		l.failLocked(now, err)
		return
	}
	if l.pauses != b.pauses {
		taken = 0 // paused while the reply was on its way; pause has set l.seen
	} else {
		// Counted from the sending, a process far from the server wakes earlier,
		// and its next request arrives with those of the near ones.
		l.unsent, l.seen, l.seenAt = 0, left, b.sent
	}
	l.shareLocked(b, taken, now)
	if l.blocked && l.unsent == 0 && l.resuming == nil {
		l.sleepLocked(now)
	} else {
		l.sendLocked(now)
	}
}

// shareLocked hands the tokens that b took to its callers. Going in the script's
// order it reaches the script's decisions, except that the tokens of a caller who
// has left pass to those behind.
func (l *line) shareLocked(b batch, taken int64, now time.Duration) {
	wasBlocked := l.blocked
	if wasBlocked {
		l.lapsesAt = now + maxLateness
	}
	for w := l.q.Front(); w != nil && w.Value.serial <= b.last; w = l.q.Front() {
		n, have := w.Value.n, l.seen
		have.tokens += taken
		switch {
		case have.pause == 0 && n <= taken:
			d := tokenbucket.Decision{OK: true, Remaining: int(min(have.tokens-n, l.burst))}
			if l.settleLocked(w, now, d, nil) {
				taken -= n
			}
		case w.Value.waits:
			if l.blocked = true; !wasBlocked {
				l.siftLocked(now)
			}
			return
		case have.pause == 0 && n <= min(have.tokens, l.burst):
			return // only a caller who has left stood in its way, so it asks again
		default:
			l.settleLocked(w, now, l.refusal(n, have.tokens, l.delay(have, float64(n))), nil)
		}
	}
	l.blocked = false
}

// siftLocked judges the callers who joined before the line was known to be blocked.
func (l *line) siftLocked(now time.Duration) {
	tokens, waiters := 0.0, 0
	for w := range l.q.All() {
		if waiters == 0 && !w.Value.waits {
			l.blocked = false // the waiters ahead of this TryTake were all refused
			return
		}
		if d, refused, err := l.judgeLocked(w.Value, tokens, waiters, now); refused {
			l.settleLocked(w, now, d, err)
		} else {
			tokens, waiters = tokens+float64(w.Value.n), waiters+1
		}
	}
}

// failLocked gives err to every caller, and sees that a pause is sent again.
func (l *line) failLocked(now time.Duration, err error) {
	for w := range l.q.All() {
		l.settleLocked(w, now, tokenbucket.Decision{}, err)
	}
	l.resuming.sign(err)
	l.resuming = nil
	if l.unsent > now && l.retry == nil {
		l.retry = time.AfterFunc(maxSleep, l.retryPause)
		go func() { l.log().Warn("redislimit: a pause has yet to reach the other processes", "error", err) }()
	}
}

func (l *line) retryPause() {
	l.q.Lock()
	defer l.q.Unlock()
	if now := l.now(); l.unsent > now {
		l.retry.Reset(maxSleep)
		l.sendLocked(now)
	} else {
		l.retry = nil
	}
}
