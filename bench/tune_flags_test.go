package bench

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/bench/internal/sim"
)

// These bounds, with the ranges of the flags, bound a sweep. Its time follows
// the number of calls and of rows, its memory follows the callers who are
// waiting at once, and virtual time stays far from overflow.
const (
	tuneMaxCalls   = 300_000
	tuneMaxRows    = 16
	tuneMaxSetting = 100_000

	// A run lasts at least this many deadlines, so that queues reach their
	// steady length, and only that share of its callers wait at once.
	tuneDeadlines = 10
)

// tuning is what the flags say. Where a default follows from other flags, 0 or
// nil stands for it until [tuning.complete].
type tuning struct {
	sim.Workload
	calls, seed, limit int
	quota              float64
	dial, interval     time.Duration

	limits, windows, bursts, sizes []int
	targets                        []time.Duration
}

type tuneFlag struct {
	name, value, usage string
	set                func(string) error
}

func (t *tuning) flags() []tuneFlag {
	perSecond := within(parseFloat, "a number", 0.01, 1e6)
	count := func(least, most int) func(string) (int, error) {
		return within(strconv.Atoi, "a whole number", least, most)
	}
	duration := func(least, most time.Duration) func(string) (time.Duration, error) {
		return within(time.ParseDuration, "a duration", least, most)
	}
	settings, span := listOf(count(1, tuneMaxSetting)), duration(time.Microsecond, time.Hour)
	return []tuneFlag{
		{"rate", "1000", "calls that arrive in a second", into(&t.Rate, perSecond)},
		{"clump", "1", "calls that arrive together", into(&t.Clump, count(1, 1000))},
		{"deadline", "500ms", "time until a caller gives up", into(&t.Deadline, span)},
		{"latency", "20ms", "mean time of a call", into(&t.Latency, duration(time.Microsecond, 10*time.Minute))},
		{"spread", "4", "p99 of a call's time over its median", into(&t.Spread, within(parseFloat, "a number", 1, 100))},
		{"capacity", "32", "calls that the downstream runs at full speed", into(&t.Capacity, count(1, 10_000))},

		{"limit", "", "limit for TuneWindow and TuneTarget (default -capacity)", into(&t.limit, count(1, 10_000))},
		{"interval", "", "shedding interval (default half of -deadline)", into(&t.interval, span)},
		{"quota", "", "tokens a second for TuneBurst (default 1.25 times -rate)", into(&t.quota, perSecond)},
		{"dial", "50ms", "time to make a resource for TunePoolSize", into(&t.dial, duration(0, time.Minute))},

		{"limits", "", "limits to try, with commas", into(&t.limits, settings)},
		{"windows", "", "windows to try, with commas", into(&t.windows, listOf(count(1, 1_000_000)))},
		{"bursts", "", "bursts to try, with commas", into(&t.bursts, settings)},
		{"sizes", "", "pool sizes to try, with commas", into(&t.sizes, settings)},
		{"targets", "", "shedding targets to try, with commas", into(&t.targets, listOf(span))},

		{"calls", "20000", "least number of calls in a row", into(&t.calls, count(1000, tuneMaxCalls))},
		{"seed", "1", "seed of the arrivals and the times", into(&t.seed, count(0, math.MaxInt32))},
	}
}

// The flags are registered as text and judged later, because package flag
// would bury its complaint under the usage of every test flag.
func init() {
	for _, f := range new(tuning).flags() {
		flag.String(f.name, f.value, "Tune benchmarks: "+f.usage)
	}
}

// userTuning returns what the command line says. A bad flag ends the process,
// so that it is reported once and not by every sweep.
var userTuning = sync.OnceValue(func() *tuning {
	given := map[string]string{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = f.Value.String() })
	t, err := parseTuning(given)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	return t
})

func parseTuning(given map[string]string) (*tuning, error) {
	t := new(tuning)
	for _, f := range t.flags() {
		text, ok := given[f.name]
		if !ok {
			if text = f.value; text == "" {
				continue
			}
		}
		if err := f.set(text); err != nil {
			return nil, fmt.Errorf("-%s %q: %w", f.name, text, err)
		}
	}
	return t, t.complete()
}

// complete checks the flags against each other, and fills in the defaults.
func (t *tuning) complete() error {
	t.Seed = uint64(t.seed)
	t.limit = cmp.Or(t.limit, t.Capacity)
	t.interval = cmp.Or(t.interval, t.Deadline/2)
	t.quota = cmp.Or(t.quota, 1.25*t.Rate)

	const mostWaiting = tuneMaxCalls / tuneDeadlines
	waiting := t.Rate * t.Deadline.Seconds()
	switch {
	case t.Deadline <= t.Latency:
		return fmt.Errorf("-deadline %v: want more than -latency %v", t.Deadline, t.Latency)
	case waiting > mostWaiting:
		return fmt.Errorf("-rate %v with -deadline %v: %.0f callers could wait at once, and the most is %d; lower either",
			t.Rate, t.Deadline, math.Ceil(waiting), mostWaiting)
	case t.windows != nil && t.windows[0] < t.limit:
		return fmt.Errorf("-windows %d: want at least -limit, which is %d", t.windows[0], t.limit)
	}
	t.calls = max(t.calls, int(tuneDeadlines*waiting), 200*t.Clump, 20*t.limit)

	slots := multiples(min(t.InFlight(), float64(t.Capacity)), 0.75, 1, 1.25, 1.5, 2, 3, 5)
	if slots[len(slots)-1] < 5 {
		slots = []int{1, 2, 3, 4, 5} // chance alone brings a few calls together
	}
	if t.Clump > 1 {
		slots = append(slots, t.Clump)
	}
	slots = sortedSet(append(slots, t.Capacity))
	orDefault(&t.limits, slots)
	orDefault(&t.sizes, slots)
	orDefault(&t.windows, multiples(float64(t.limit), 1, 2, 4, 8, 16, 32, 64))
	orDefault(&t.bursts, sortedSet(append(multiples(float64(t.Clump), 1, 2, 5, 10, 20, 50), 1)))
	orDefault(&t.targets, []time.Duration{t.Latency / 20, t.Latency / 4, t.Latency / 2, t.Latency, 2 * t.Latency, 5 * t.Latency, 20 * t.Latency})
	return nil
}

func orDefault[T any](list *[]T, values []T) {
	if *list == nil {
		*list = values
	}
}

func multiples(base float64, factors ...float64) (values []int) {
	for _, f := range factors {
		values = append(values, max(1, int(math.Round(base*f))))
	}
	return values
}

func sortedSet[T cmp.Ordered](values []T) []T {
	slices.Sort(values)
	return slices.Compact(values)
}

func parseFloat(s string) (float64, error) { return strconv.ParseFloat(s, 64) }

func within[T cmp.Ordered](parse func(string) (T, error), kind string, least, most T) func(string) (T, error) {
	return func(s string) (T, error) {
		v, err := parse(strings.TrimSpace(s))
		if err == nil && v >= least && v <= most { // false for NaN
			return v, nil
		}
		return v, fmt.Errorf("want %s from %v to %v", kind, least, most)
	}
}

func listOf[T cmp.Ordered](parse func(string) (T, error)) func(string) ([]T, error) {
	return func(s string) (values []T, err error) {
		if strings.Count(s, ",") >= tuneMaxRows {
			return nil, fmt.Errorf("want at most %d values", tuneMaxRows)
		}
		for field := range strings.SplitSeq(s, ",") {
			v, err := parse(field)
			if err != nil {
				return nil, fmt.Errorf("%w between the commas", err)
			}
			values = append(values, v)
		}
		return sortedSet(values), nil
	}
}

func into[T any](p *T, parse func(string) (T, error)) func(string) error {
	return func(s string) (err error) {
		*p, err = parse(s)
		return err
	}
}
