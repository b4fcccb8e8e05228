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
// goroutine, one at a time and on its own context. It is answered with
// ErrBadConn, which sends each of them round again to borrow for themselves.
type front struct {
	db     *sql.DB
	opener context.Context // the opener goroutine's
	opened bool            // db and opener are set, and stay as they are

	watching atomic.Bool // timer is armed

	mu     sync.Mutex
	timer  *time.Timer
	closed bool
}

const (
	// Each answer to the opener posts another request for every caller still
	// queued. From some 1,300 callers on, that reaches this cap and some get
	// ErrBadConn. With no cap it would fill the opener's channel, and deadlock.
	outOfReach = 900_000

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

// open makes the *sql.DB, and learns its opener's context by having one knock
// queue behind another.
func (f *front) open(c driver.Connector) {
	f.db = sql.OpenDB(c)
	f.db.SetMaxOpenConns(1)
	var second sync.WaitGroup
	f.knock(func() {
		second.Go(func() { f.knock(func() {}) })
		for f.db.Stats().WaitCount == 0 {
			runtime.Gosched()
		}
	})
	second.Wait()
	f.db.SetMaxOpenConns(0)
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
		return driver.ErrBadConn
	}
	if f.liftCap() {
		f.knock(func() {})
	}
	if !f.watching.Load() {
		f.watch()
	}
	return nil
}

// liftCap reports whether there was a cap to lift.
func (f *front) liftCap() bool {
	n := f.db.Stats().MaxOpenConnections
	if n == 0 || n == outOfReach {
		return false
	}
	f.db.SetMaxOpenConns(outOfReach)
	return true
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
	if f.liftCap() {
		f.knock(func() {})
	}
	if f.db.Stats().OpenConnections > 0 {
		f.watch()
	}
}

func (f *front) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	if f.timer != nil {
		f.timer.Stop()
	}
}
