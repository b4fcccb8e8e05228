package sim

import (
	"context"
	"errors"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/dispatcher"
)

// Serve has each call arrive at its time, on a goroutine of its own, and pass
// through l. At its deadline a caller gives up, and its work stops.
func (w Workload) Serve(calls []Call, l Limiter) (res Result) {
	inBubble(func() {
		do, closeLimiter := l()
		defer closeLimiter()
		run := newWorld(calls, w.Capacity)
		run.loop(calls, func(i int) {
			ctx, cancel := context.WithTimeout(context.Background(), w.Deadline)
			defer cancel()
			err := do(ctx, func(ctx context.Context) error { return run.work(ctx, i) })

			r := &run.records[i]
			r.arrived, r.ended = calls[i].At, run.now()
			switch {
			case r.ended-r.arrived >= w.Deadline:
				r.outcome = late
			case errors.Is(err, sluice.ErrOverloaded):
				r.outcome = refused
			default:
				must(err)
			}
			r.wait = r.ended - r.arrived
			if r.admitted {
				r.wait = r.started - r.arrived
			}
		})
		res = summarize(run.records)
		res.Peak = run.down.peak
	})
	return res
}

// Stream runs the calls as one batch through [dispatcher.Map], for a consumer
// who takes no time. Arrival times and the deadline play no part. A call's wait
// is the time that its result is held back for the sake of order, and Peak
// counts the items taken and not yet delivered.
func (w Workload) Stream(calls []Call, limit int, opts ...dispatcher.Option) (res Result) {
	inBubble(func() {
		run := newWorld(calls, w.Capacity)
		items := make([]int, len(calls))
		for i := range items {
			items[i] = i
		}
		results := dispatcher.Map(dispatcher.FromSlice(items), limit, func(ctx context.Context, i int) (int, error) {
			err := run.work(ctx, i)
			r := &run.records[i]
			r.arrived, r.ended = r.started, run.now()
			return i, err
		}, opts...)

		deliveries := make([]time.Duration, 0, len(calls))
		run.spawn(func() {
			for i, err := range results.All(context.Background()) {
				must(err)
				run.records[i].wait = run.now() - run.records[i].ended
				deliveries = append(deliveries, run.now())
			}
		})
		run.loop(nil, nil)
		res = summarize(run.records)
		res.Peak = mostHeld(run.records, deliveries)
	})
	return res
}

// must stops at an error that no workload should cause, which would otherwise
// pass for a figure.
func must(err error) {
	if err != nil {
		panic("sim: " + err.Error())
	}
}
