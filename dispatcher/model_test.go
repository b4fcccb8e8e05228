package dispatcher_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/dispatcher"
)

// A mapModel says exactly what a Map has taken and delivered once everything has
// come to rest. Its consumer stays in the loop body until it is let go.
type mapModel struct {
	limit, window int
	unordered     bool
	isError       []bool // for each element of the input

	taken     int
	running   map[int]bool
	waiting   []int // elements with an outcome, in the order in which they got it
	held      []int // errors of the input that wait for earlier tasks
	delivered []int
	inBody    bool
}

func (m *mapModel) settle() {
	for m.release() || m.deliver() || m.take() {
		continue
	}
}

func (m *mapModel) release() bool {
	if len(m.held) == 0 {
		return false
	}
	for i := range m.running {
		if i < m.held[0] {
			return false
		}
	}
	m.waiting, m.held = append(m.waiting, m.held[0]), m.held[1:]
	return true
}

func (m *mapModel) deliver() bool {
	at := 0
	if !m.unordered {
		at = slices.Index(m.waiting, len(m.delivered))
	}
	if m.inBody || len(m.waiting) == 0 || at < 0 {
		return false
	}
	m.delivered, m.inBody = append(m.delivered, m.waiting[at]), true
	m.waiting = slices.Delete(m.waiting, at, at+1)
	return true
}

func (m *mapModel) take() bool {
	ahead, bound := m.taken-len(m.delivered), m.window
	if m.inBody {
		ahead, bound = ahead+1, min(2*m.limit, m.window)
	}
	if m.taken == len(m.isError) || len(m.running) == m.limit || ahead >= bound {
		return false
	}
	if m.isError[m.taken] {
		m.held = append(m.held, m.taken)
	} else {
		m.running[m.taken] = true
	}
	m.taken++
	return true
}

type numberedError int

func (e numberedError) Error() string { return fmt.Sprint("error ", int(e)) }

func TestMapTakesAndDeliversExactlyAsTheModelDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { rapid.SyncTest(t, checkMapStepByStep) })
}

func checkMapStepByStep(t *rapid.T) {
	m := &mapModel{
		limit:     rapid.IntRange(1, 4).Draw(t, "limit"),
		unordered: rapid.Bool().Draw(t, "unordered"),
		isError:   make([]bool, rapid.SampledFrom([]int{0, 5, 200, 200}).Draw(t, "length")),
		running:   map[int]bool{},
	}
	m.window = m.limit + rapid.IntRange(0, 3*m.limit).Draw(t, "slack")
	opts := []dispatcher.Option{dispatcher.WithWindow(m.window)}
	if m.unordered {
		opts = append(opts, dispatcher.WithUnordered())
	}

	var (
		mu        sync.Mutex
		running   = map[int]chan struct{}{}
		taken     int
		delivered []int
	)
	note := func(f func()) { mu.Lock(); defer mu.Unlock(); f() }
	in := dispatcher.FromSlice(upTo(len(m.isError)))
	fromSlice := rapid.Bool().Draw(t, "fromSlice")
	if !fromSlice {
		for i := range min(len(m.isError), 30) {
			m.isError[i] = rapid.IntRange(0, 3).Draw(t, "isError") == 3
		}
		in = source(func(_ context.Context, yield func(int, error) bool) {
			for i, isError := range m.isError {
				var err error
				if isError {
					err = numberedError(i)
				}
				note(func() { taken++ })
				if !yield(i, err) {
					return
				}
			}
		})
	}
	task := func(ctx context.Context, i int) (int, error) {
		finish := make(chan struct{})
		note(func() { running[i] = finish })
		defer note(func() { delete(running, i) })
		select {
		case <-finish:
		case <-ctx.Done():
		}
		return i, nil
	}

	ctx, cancel := context.WithCancel(context.Background())
	letGo := make(chan struct{})
	var consumer sync.WaitGroup
	defer consumer.Wait()
	defer close(letGo)
	defer cancel()
	consumer.Go(func() {
		for i, err := range dispatcher.Map(in, m.limit, task, opts...).All(ctx) {
			if n, ok := err.(numberedError); ok { //nolint:errorlint // It must be passed on unchanged.
				i = int(n)
			}
			note(func() { delivered = append(delivered, i) })
			<-letGo
		}
	})

	finish := func(pick func(t *rapid.T, running []int) int) func(*rapid.T) {
		return func(t *rapid.T) {
			if len(m.running) == 0 {
				return
			}
			i := pick(t, slices.Sorted(maps.Keys(m.running)))
			note(func() { close(running[i]) })
			delete(m.running, i)
			m.waiting = append(m.waiting, i)
		}
	}
	t.Repeat(map[string]func(*rapid.T){
		"finish any":    finish(func(t *rapid.T, running []int) int { return rapid.SampledFrom(running).Draw(t, "task") }),
		"finish newest": finish(func(_ *rapid.T, running []int) int { return slices.Max(running) }),
		"consume": func(*rapid.T) {
			if m.inBody {
				letGo <- struct{}{}
				m.inBody = false
			}
		},
		"": func(t *rapid.T) {
			m.settle()
			synctest.Wait()
			mu.Lock()
			defer mu.Unlock()
			if got, want := slices.Sorted(maps.Keys(running)), slices.Sorted(maps.Keys(m.running)); !slices.Equal(got, want) {
				t.Fatalf("running %v, want %v", got, want)
			}
			if !slices.Equal(delivered, m.delivered) {
				t.Fatalf("delivered %v, want %v", delivered, m.delivered)
			}
			if !fromSlice && taken != m.taken {
				t.Fatalf("took %d, want %d", taken, m.taken)
			}
		},
	})
}
