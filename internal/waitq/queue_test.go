package waitq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/rapidtest"
)

func TestMain(m *testing.M) { rapidtest.Main(m) }

type caller struct {
	id     int
	w      *Waiter[int]
	since  time.Duration
	cancel func()
	got    chan outcome
}

type outcome struct {
	value  int
	waited time.Duration
	err    error
}

func TestQueueBehavesLikeASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			var (
				q          Queue[int]
				model      []*caller
				now, total time.Duration
				joined     int
			)
			defer func() {
				for _, c := range model {
					c.cancel()
				}
			}()
			// leaves has end remove a caller, who must then return wantErr.
			leaves := func(wantErr error, end func(*rapid.T, *caller)) func(*rapid.T) {
				return func(t *rapid.T) {
					if len(model) == 0 {
						t.Skip()
					}
					i := rapid.IntRange(0, len(model)-1).Draw(t, "place")
					c := model[i]
					end(t, c)
					model, total = slices.Delete(model, i, i+1), total+now-c.since
					if got, want := <-c.got, (outcome{c.id, now - c.since, wantErr}); got != want {
						t.Fatalf("got %v, want %v", got, want)
					}
				}
			}
			t.Repeat(map[string]func(*rapid.T){
				"push": func(t *rapid.T) {
					for range rapid.IntRange(1, 8).Draw(t, "callers") {
						ctx, cancel := context.WithCancel(context.Background())
						joined++
						q.Lock()
						c := &caller{joined, q.Push(ctx.Done(), joined, now), now, cancel, make(chan outcome, 1)}
						place := len(model)
						if rapid.Bool().Draw(t, "backdated") {
							c.since -= time.Duration(rapid.IntRange(0, 3).Draw(t, "seconds")) * time.Second
							q.Backdate(c.w, c.since)
							place, _ = slices.BinarySearchFunc(model, c, func(a, b *caller) int { return cmp.Compare(a.since, b.since) })
						}
						q.Unlock()
						model = slices.Insert(model, place, c)
						go func() {
							v, waited, err := q.Wait(ctx, c.w, func(w *Waiter[int]) { q.Fail(w, now, io.ErrClosedPipe) })
							c.got <- outcome{v, waited, err}
						}()
					}
				},
				"tick":   func(*rapid.T) { now += time.Second },
				"cancel": leaves(context.Canceled, func(_ *rapid.T, c *caller) { c.cancel() }),
				"fail": leaves(io.EOF, func(_ *rapid.T, c *caller) {
					q.Lock()
					defer q.Unlock()
					q.Fail(c.w, now, io.EOF)
				}),
				"grant then cancel": leaves(nil, func(t *rapid.T, c *caller) {
					q.Lock()
					defer q.Unlock()
					if !q.Grant(c.w, now) {
						t.Error("a live waiter declined its grant")
					}
					c.cancel()
				}),
				"cancel then grant": leaves(context.Canceled, func(t *rapid.T, c *caller) {
					q.Lock()
					defer q.Unlock()
					c.cancel()
					if q.Grant(c.w, now) {
						t.Error("a cancelled waiter took a grant")
					}
				}),
				"": func(t *rapid.T) {
					q.Lock()
					defer q.Unlock()
					inOrder := slices.EqualFunc(slices.Collect(q.All()), model, func(w *Waiter[int], c *caller) bool { return w.Value == c.id })
					if !inOrder || q.Len() != len(model) || q.WaitTime() != total {
						t.Fatalf("in order: %v; Len %d, want %d; WaitTime %v, want %v", inOrder, q.Len(), len(model), q.WaitTime(), total)
					}
				},
			})
		})
	})
}

// surge queues one waiter for each element of ws, and grants them all after d.
func surge[T any](q *Queue[T], ws []*Waiter[T], value T, d time.Duration) {
	q.Lock()
	for i := range ws {
		ws[i] = q.Push(nil, value, 0)
	}
	for w := range q.All() {
		q.Grant(w, d)
	}
	q.Unlock()
	for _, w := range ws {
		_, _, _ = q.Wait(context.Background(), w, nil)
	}
}

func TestWaitingAllocatesNothing(t *testing.T) {
	if rapidtest.Race {
		t.Skip("the race detector drops pooled waiters")
	}
	var q Queue[int]
	ws := make([]*Waiter[int], 100)
	if n := testing.AllocsPerRun(100, func() { surge(&q, ws, 0, 0) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestSparesHoldNoValuesAndASurgeOfThemIsCollected(t *testing.T) {
	var q Queue[*[64]byte]
	value := new([64]byte)
	ws := make([]*Waiter[*[64]byte], 1000)
	surge(&q, ws, value, 0)
	weakValue, spares := weak.Make(value), make([]weak.Pointer[Waiter[*[64]byte]], len(ws))
	for i, w := range ws {
		spares[i] = weak.Make(w)
	}
	runtime.GC()
	if weakValue.Value() != nil {
		t.Error("a spare still holds its value")
	}
	runtime.GC()
	kept := slices.DeleteFunc(spares, func(w weak.Pointer[Waiter[*[64]byte]]) bool { return w.Value() == nil })
	if len(kept) != 1 {
		t.Errorf("%d spares outlived two collections, want 1", len(kept))
	}
	runtime.KeepAlive(&q)
}

func TestALoneWaiterNeedsNoPool(t *testing.T) {
	var q Queue[int]
	ws := make([]*Waiter[int], 1)
	for range 3 {
		if surge(&q, ws, 0, 0); ws[0] != &q.spares.first {
			t.Fatal("it came from the pool")
		}
	}
}

func TestWaitTimeDoesNotOverflow(t *testing.T) {
	var q Queue[int]
	surge(&q, make([]*Waiter[int], 3), 0, math.MaxInt64/2)
	if got := q.WaitTime(); got != math.MaxInt64 {
		t.Errorf("WaitTime = %v", got)
	}
}

func TestAlarmRingsAtItsLastSettingAndNotOnceTheQueueIsEmpty(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue[int]
		var rings atomic.Int64
		start := time.Now()
		setAndSleep := func(at, sleep time.Duration, want int64) {
			t.Helper()
			q.Lock()
			q.SetAlarm(time.Since(start), at, func() { rings.Add(1) })
			q.Unlock()
			time.Sleep(sleep)
			synctest.Wait()
			if got := rings.Load(); got != want {
				t.Fatalf("%d rings after %v, want %d", got, time.Since(start), want)
			}
		}
		w := q.Push(nil, 0, 0)
		setAndSleep(5, 1, 0)
		setAndSleep(3, 2, 1)
		setAndSleep(3, 0, 2)
		setAndSleep(6, 1, 2)
		setAndSleep(9, 4, 2)
		q.Lock()
		q.Grant(w, 8)
		q.Unlock()
		time.Sleep(time.Hour)
		if rings.Load() != 2 {
			t.Error("the alarm of an empty queue rang")
		}
	})
}

// A gate with no permits of its own: each waiter is handed a value.
func Example() {
	var q Queue[string]
	ctx := context.Background()

	q.Lock()
	w := q.Push(ctx.Done(), "", 0)
	q.Unlock()

	go func() {
		q.Lock()
		defer q.Unlock()
		if w := q.Front(); q.Grant(w, time.Second) {
			w.Value = "a connection"
		}
	}()

	fmt.Println(q.Wait(ctx, w, func(w *Waiter[string]) { q.Fail(w, time.Second, errors.New("left")) }))
	// Output: a connection 1s <nil>
}
