// Package sim puts the real limiters between made-up callers and a made-up
// downstream, in virtual time, and reports how the callers fared.
//
// A [Workload] draws a list of calls from a seed. [Workload.Serve] has them
// arrive on their own, as a server's requests do, and [Workload.Stream] runs
// them as one batch. The package trusts its arguments: whoever reads them from
// a user must bound them.
package sim

import (
	"math"
	"math/rand/v2"
	"time"
)

// A Workload describes the callers, and the downstream that they call.
type Workload struct {
	Rate     float64       // calls a second, on average
	Clump    int           // calls that arrive together; at least 1
	Deadline time.Duration // from a call's arrival until its caller gives up

	Latency  time.Duration // the mean time of a call, within Capacity
	Spread   float64       // the 99th percentile of that time over its median; at least 1
	Capacity int           // calls that the downstream runs at full speed

	Seed uint64
}

// A Call is one piece of work.
type Call struct {
	At   time.Duration // when it arrives; later than the call before
	Work time.Duration // what it takes at full speed
}

// z99 is the 99th percentile of the standard normal distribution.
const z99 = 2.3263478740408408

// Draw returns n calls. Clumps arrive as a Poisson process, and times are
// log-normal.
func (w Workload) Draw(n int) []Call {
	random := rand.New(rand.NewPCG(w.Seed, 0))
	sigma := math.Log(w.Spread) / z99
	gap := float64(w.Clump) / w.Rate * float64(time.Second)

	calls := make([]Call, n)
	var at time.Duration
	for i := range calls {
		at++ // so that no two deadlines race
		if i%w.Clump == 0 {
			at += time.Duration(random.ExpFloat64() * gap)
		}
		work := float64(w.Latency) * math.Exp(sigma*random.NormFloat64()-sigma*sigma/2)
		calls[i] = Call{At: at, Work: max(1, time.Duration(work))}
	}
	return calls
}

// InFlight is Little's law: the mean number of calls under way, if all are
// admitted and run at full speed.
func (w Workload) InFlight() float64 { return w.Rate * w.Latency.Seconds() }
