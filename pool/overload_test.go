package pool_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/pool"
)

func TestOverloadedPoolKeepsItsThroughputAndItsResources(t *testing.T) {
	t.Run("callers time out in the queue", func(t *testing.T) { overload(t, 0, stall, 0) })
	t.Run("MaxWait leaves time for the work", func(t *testing.T) { overload(t, 35*ms, take, 0) })
}

func TestWorkCutShortByOverloadCostsResourcesOnlyAtTheOnset(t *testing.T) { overload(t, 0, take, 8) }

func TestSheddingStartsOnlyAfterALateLoanIsSpoiltAndThenLapses(t *testing.T) {
	t.Run("by Discard", func(t *testing.T) { shedding(t, func(_ *rig, l pool.Lease[int]) { l.Discard() }) })
	t.Run("by Reset", func(t *testing.T) {
		shedding(t, func(r *rig, l pool.Lease[int]) { r.on("Reset", only(l.Value(), fail)); l.Release() })
	})
	t.Run("by Check", func(t *testing.T) {
		shedding(t, func(r *rig, l pool.Lease[int]) {
			r.on("Check", only(l.Value(), fail))
			next := r.join(r.t.Context())
			l.Release()
			<-next.done
			next.lease.Release()
		})
	})
}

func shedding(t *testing.T, ruin func(*rig, pool.Lease[int])) {
	bubble(t, pool.Config{MaxSize: 1}, func(t *testing.T, r *rig) {
		held := r.get(1)
		// pass hands the resource, after a wait, to a caller with 10 ms, who
		// may have another behind it.
		pass := func(wait time.Duration, alone bool) error {
			waiters := []*waiter{r.join(within(t, 10*ms))}
			if !alone {
				waiters = append(waiters, r.join(t.Context()))
			}
			time.Sleep(wait)
			for _, w := range waiters {
				held.Release()
				<-w.done
				held = w.lease
			}
			return waiters[0].err
		}
		spoil := func(wait, hold time.Duration) {
			matches(t, pass(wait, true), nil)
			time.Sleep(hold)
			ruin(r, held)
			held, _ = r.Acquire(t.Context())
		}

		spoil(4*ms, 7*ms) // it had most of its time
		spoil(6*ms, 3*ms) // its deadline was not to blame
		matches(t, pass(9*ms, false), nil)

		spoil(6*ms, 4*ms)
		matches(t, pass(5*ms, false), nil)
		matches(t, pass(9*ms, true), nil)
		for range 3 {
			time.Sleep(300 * ms)
			err := pass(6*ms, false)
			matches(t, err, sluice.ErrOverloaded)
			contains(t, err.Error(), "shed, too near its deadline: waited 6ms")
		}
		time.Sleep(100 * ms) // a second after the loss, however many were shed since
		matches(t, pass(9*ms, false), nil)
		equal(t, "Rejected", r.stats().Rejected, 3)
	})
}

func TestLateWaiterIsShedWithoutWaitingForACheck(t *testing.T) {
	bubble(t, pool.Config{MaxSize: 1}, func(t *testing.T, r *rig) {
		held := r.get(1)
		victim := r.join(within(t, 10*ms))
		time.Sleep(6 * ms)
		held.Release()
		spoilt := victim.gets(1)
		time.Sleep(4 * ms)
		spoilt.Discard() // starts the shedding

		held = r.get(2)
		r.on("Check", take(20*ms))
		late, patient := r.join(within(t, 10*ms)), r.join(t.Context())
		time.Sleep(6 * ms)
		held.Release()
		contains(t, late.fails(sluice.ErrOverloaded), "shed, too near its deadline: waited 6ms")
		patient.gets(2)
	})
}

func TestBurstsThatFitAreServedInFullAfterOneThatDidNot(t *testing.T) {
	bubble(t, pool.Config{MaxSize: 4}, func(t *testing.T, r *rig) {
		burst := func(callers int) int64 {
			var failed atomic.Int64
			var wg sync.WaitGroup
			for range callers {
				wg.Go(func() {
					if r.Do(within(t, 105*ms), take(10*ms)) != nil {
						failed.Add(1)
					}
				})
			}
			wg.Wait()
			time.Sleep(time.Second)
			return failed.Load()
		}
		equal(t, "failures of 41", burst(41), 1)
		for range 5 {
			equal(t, "failures of 40", burst(40), 0)
		}
	})
}

// overload offers a pool twice its capacity, in callers with 50 ms to spare.
func overload(t *testing.T, maxWait time.Duration, workFor func(time.Duration) script, mayLose int64) {
	const (
		size        = 8
		check, work = ms, 9 * ms
		span        = 4 * time.Second
		capacity    = int64(size * span / (check + work))
	)
	bubble(t, pool.Config{MaxSize: size, MaxWait: maxWait}, func(t *testing.T, r *rig) {
		r.on("New", take(20*ms))
		r.on("Check", take(check))
		random := rand.New(rand.NewPCG(1, 2))
		var served, timedOut atomic.Int64
		var wg sync.WaitGroup
		for time.Since(r.start) < span {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(context.Background(), 50*ms)
				defer cancel()
				if r.Do(ctx, workFor(work)) != nil {
					timedOut.Add(1)
				} else if time.Since(r.start) <= span {
					served.Add(1)
				}
			})
			time.Sleep(time.Duration(random.ExpFloat64() * float64(span) / float64(2*capacity)))
		}
		wg.Wait()
		t.Logf("served %d of a possible %d, %d timed out, %d closed", served.Load(), capacity, timedOut.Load(), r.stats().Closed)
		if served.Load() < capacity*95/100 || timedOut.Load() < capacity*9/10 {
			t.Error("want 95% served, and about as many timed out")
		}
		if s := r.stats(); s.Closed > mayLose || s.Created > size+mayLose {
			t.Errorf("made %d and closed %d", s.Created, s.Closed)
		}
	})
}
