package tokenbucket

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/sluice/sluice/internal/waitq"
)

// This file is how a Keyed stores keys and forgets them.
//
// Invariant: a page or a shard whose due time is yet to come holds no full
// account. Spending only puts off the time at which an account is full, so the
// hot path need not touch either. Whatever may bring it forward calls markLocked,
// and looking through a page makes its time exact again.
//
// A removed row keeps its key alive until the table is rebuilt. That is done before
// such keys outnumber the cap, and within purgeEvery sweeps in any case.

const (
	shardCount = 64
	pageSize   = 64 // rows

	// sweepEvery is the least time between sweeps, and linger is how long a key
	// must have been full for a sweep to take it. A key that refills between
	// calls is thus not dropped and added over and over.
	sweepEvery = 5 * time.Second
	linger     = askEvery

	// A purge copies a table, which is too dear to do at every sweep for a few rows.
	purgeEvery = 10 // sweeps
)

type shard[K comparable] struct {
	mu         sync.Mutex
	table      *atomic.Pointer[table[K]] // kept off the cache line of the lock
	live, gone int                       // rows
	pages      []time.Duration           // the due time of each

	due atomic.Int64 // written under mu
}

func (s *shard[K]) rows() table[K] { return *s.table.Load() }

// markLocked notes that row i may be full from now on.
func (s *shard[K]) markLocked(i int, now time.Duration) {
	s.pages[i/pageSize] = min(s.pages[i/pageSize], now)
	if int64(now) < s.due.Load() {
		s.due.Store(int64(now))
	}
}

// addLocked returns the index of a row for key, which must not have one. The
// row's word is shut.
func (s *shard[K]) addLocked(hash uint32, key K, sc *scale, now time.Duration) int {
	rows := s.rows()
	s.live++
	if i, ok := rows.revive(hash, key, sc); ok {
		s.gone--
		return i
	}
	if rows.crowded(s.live + s.gone) {
		s.rebuildLocked(max(len(rows), rowsFor(s.live)), now)
	}
	return s.rows().add(hash, key, sc)
}

// removeLocked expects that the row's word is shut.
func (s *shard[K]) removeLocked(r *row[K]) {
	r.remove()
	s.live, s.gone = s.live-1, s.gone+1
}

// rebuildLocked shuffles the rows, and so makes every page due.
func (s *shard[K]) rebuildLocked(size int, due time.Duration) {
	rows := s.rows().moveTo(size)
	s.table.Store(&rows)
	s.gone = 0
	s.pages = slices.Repeat([]time.Duration{due}, (len(rows)+pageSize-1)/pageSize)
}

// forget drops full keys from s. If urgent, it spares none for being recently
// used. Even then it clears every page: making room in only some would crowd the
// others, since new keys land all over the table.
func (k *Keyed[K]) forget(s *shard[K], urgent bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := k.clock.now()
	before := s.live
	for page := range s.pages {
		if s.pages[page] <= now {
			s.forgetPageLocked(page, now, urgent)
		}
	}
	due := forever
	for _, at := range s.pages {
		due = min(due, at)
	}
	if urgent && s.gone > k.maxGone() {
		s.rebuildLocked(len(s.rows()), due) // no smaller, since a flood will fill it again
	}
	// In this order, whoever sees the later due time also sees the room made.
	k.keys.Add(int64(s.live - before))
	s.due.Store(int64(due))
}

func (s *shard[K]) forgetPageLocked(page int, now time.Duration, urgent bool) {
	rows, due := s.rows(), forever
	for i := page * pageSize; i < min((page+1)*pageSize, len(rows)); i++ {
		r := &rows[i]
		if !r.live() {
			continue
		}
		w := r.word.Load()
		a := r.account(w)
		at := a.fullAt()
		// A key that was asked about lately would be asked about again too soon.
		idle := at <= now-linger && (r.askTime() <= now || r.askTime() == forever)
		if at <= now && (urgent || idle) && r.word.CompareAndSwap(w, shut) {
			s.removeLocked(r)
		} else {
			due = min(due, at)
		}
	}
	s.pages[page] = due
}

// maxGone is how many removed rows a shard may keep: its share of the cap.
func (k *Keyed[K]) maxGone() int { return k.maxKeys / shardCount }

// shrink fits the table to its keys if it is far too large, or has more than
// maxGone removed rows. It reports whether any of those are left.
func (s *shard[K]) shrink(maxGone int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if 3*s.live < len(s.rows()) || s.gone > maxGone {
		s.rebuildLocked(rowsFor(s.live), time.Duration(s.due.Load()))
	}
	return s.gone > 0
}

// reserve claims a place for a new key, if the cap leaves one. Beyond the cap
// there are as many spare places again.
func (k *Keyed[K]) reserve(spare bool) bool {
	for {
		n := k.keys.Load()
		if over := n - int64(k.maxKeys); over >= 0 && (!spare || over >= int64(k.maxKeys)) {
			return false
		}
		if k.keys.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

// makeRoom forgets keys until there is a place for one more. If none is full at
// now, it returns the least time until one is. The caller holds no lock.
//
// The shards take turns, so that none grows far beyond its share.
func (k *Keyed[K]) makeRoom(now time.Duration) (retryAfter time.Duration) {
	turn, due := k.turn.Load(), forever
	for i := range uint32(shardCount) {
		s := &k.shards[(turn+i)%shardCount]
		if s.due.Load() <= int64(now) {
			k.turn.Store(turn + i + 1)
			k.forget(s, true)
		}
		due = min(due, time.Duration(s.due.Load()))
		if k.keys.Load() < int64(k.maxKeys) {
			return 0
		}
	}
	if due == forever {
		return time.Minute // only a refund or a new plan can help, at a time unknown
	}
	return max(due-now, 0)
}

// A sweeper is the timer that forgets keys when no caller needs their places.
type sweeper struct {
	mu     sync.Mutex
	timer  *time.Timer
	sweeps uint
	at     atomic.Int64 // when it fires, or forever; written under mu
}

// sweepBy makes sure that a sweep comes no later than at.
func (k *Keyed[K]) sweepBy(now, at time.Duration) {
	s := &k.sweeper
	if s.at.Load() <= int64(at) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.at.Load() <= int64(at) {
		return
	}
	s.at.Store(int64(at))
	if s.timer != nil {
		s.timer.Reset(at - now)
		return
	}
	// The timer must not keep alive a Keyed that its user has dropped.
	ref := weak.Make(k)
	s.timer = time.AfterFunc(at-now, func() {
		if k := ref.Value(); k != nil {
			k.sweep()
		}
	})
}

func (k *Keyed[K]) sweep() {
	// From here on, a row that is marked behind our back sets the timer itself.
	k.sweeper.mu.Lock()
	k.sweeper.at.Store(int64(forever))
	maxGone := k.maxGone()
	if k.sweeper.sweeps++; k.sweeper.sweeps%purgeEvery == 0 {
		maxGone = 0
	}
	k.sweeper.mu.Unlock()

	due := forever
	for i := range k.shards {
		s := &k.shards[i]
		k.forget(s, false)
		due = min(due, time.Duration(s.due.Load()))
		if s.shrink(maxGone) {
			due = 0 // sweep on until they are purged
		}
	}
	now := k.clock.now()
	k.sweepBy(now, max(due, waitq.Later(now, sweepEvery)))
}
