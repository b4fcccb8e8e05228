package sqlpool

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// A front keeps callers out of database/sql's own queue, where no MaxWait applies.
//
// Anyone who holds the *sql.DB can call SetMaxOpenConns, and nothing reports
// that. So the cap is looked for before every loan, and raised out of reach. A
// cap that is set while that many connections are out lets nobody get as far as
// a loan, so a timer looks too, for as long as any are out.
//
// Callers who were queued meanwhile are served by database/sql's opener
// goroutine, one at a time and on its own context. It is answered with a
// [comeAgain], which sends each of them round to borrow for themselves.
type front struct {
	db     *sql.DB
	opener context.Context // the opener goroutine's
	opened bool            // db and opener are set, and stay as they are

	watching atomic.Bool // timer is armed

	mu     sync.Mutex
	room   sync.Cond // the handle is no longer crowded, or it is closed
	timer  *time.Timer
	closed bool
}

const (
	// Each answer to the opener posts another request for every caller still
	// queued, and those count as open connections. With no cap they would fill the
	// opener's channel, which holds a million, and deadlock.
	outOfReach = 900_000
	crowded    = outOfReach / 2

	watchEvery = 100 * time.Millisecond
)

// A knock is the context of a Connect that is meant to fail, since database/sql
// then wakes its opener for whoever is queued. Connect calls before first.
type knock struct {
	context.Context
	before func()
}

var errKnock = errors.New("sqlpool: not a request for a connection")

func (f *front) knock(before func()) {
	_, _ = f.db.Conn(&knock{context.Background(), before}) // always fails
}

// A comeAgain is an ErrBadConn that is in no hurry to say so.
//
// Behind a long queue the opener's requests reach the cap. A caller who came
// again at once would queue again, and database/sql gives it only three tries.
// So Is, which database/sql calls on the caller's goroutine with no lock of the
// handle's held, waits for the count to fall. That takes an empty queue.
type comeAgain struct{ front *front }

func (comeAgain) Error() string { return driver.ErrBadConn.Error() }

func (e comeAgain) Is(target error) bool {
	f := e.front
	f.mu.Lock()
	defer f.mu.Unlock()
	for !f.closed && f.db.Stats().OpenConnections > crowded {
		f.room.Wait()
	}
	return target == driver.ErrBadConn
}

// open makes the *sql.DB, and learns its opener's context by having one knock
// queue behind another.
func (f *front) open(c driver.Connector) {
	f.db, f.room.L = sql.OpenDB(c), &f.mu
	f.db.SetMaxOpenConns(1)
	var second sync.WaitGroup
	f.knock(func() {
		second.Go(func() { f.knock(func() {}) })
		for f.db.Stats().WaitCount == 0 {
			runtime.Gosched()
		}
	})
	second.Wait()
	f.db.SetMaxOpenConns(outOfReach)
	f.opened = true
}

// admit returns nil if ctx belongs to a caller who wants a connection.
func (f *front) admit(ctx context.Context) error {
	if k, ok := ctx.(*knock); ok {
		k.before()
		return errKnock
	}
	if !f.opened {
		f.opener = ctx
		return errKnock
	}
	if ctx == f.opener {
		f.liftCap()
		f.announceRoom()
		return comeAgain{f}
	}
	if !f.watching.Load() {
		f.watch()
	}
	f.uncap()
	return nil
}

// uncap frees whoever is queued. The timer must be armed first, since the knock
// may itself queue behind a cap that is set again.
func (f *front) uncap() {
	if f.liftCap() {
		f.knock(func() {})
	}
}

// liftCap reports whether the cap had been changed. Even a change to 0 counts,
// since it wakes nobody who queued under an earlier one.
func (f *front) liftCap() bool {
	if f.db.Stats().MaxOpenConnections == outOfReach {
		return false
	}
	f.db.SetMaxOpenConns(outOfReach)
	return true
}

func (f *front) announceRoom() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.db.Stats().OpenConnections <= crowded {
		f.room.Broadcast()
	}
}

func (f *front) watch() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed && !f.watching.Swap(true) {
		f.timer = time.AfterFunc(watchEvery, f.look)
	}
}

func (f *front) look() {
	// A caller is counted as open before admit reads this flag, so either it
	// arms the timer or the count below includes it.
	f.watching.Store(false)
	if f.db.Stats().OpenConnections > 0 {
		f.watch()
	}
	f.announceRoom() // the crowd may have been callers, not the opener's requests
	f.uncap()
}

func (f *front) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.room.Broadcast()
	if f.timer != nil {
		f.timer.Stop()
	}
}
