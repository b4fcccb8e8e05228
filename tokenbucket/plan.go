package tokenbucket

import (
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"
)

// Per returns the rate of n tokens in each period d. It panics if n is negative
// or d is not positive.
//
// A bucket starts full, so New(Per(n, d), n) lets 2n through in the first
// period, and again after each lull. To stay under a quota that is counted in
// windows, split it between the two: New(Per(90, time.Minute), 10) never grants
// more than 100 in a minute.
func Per(n int, d time.Duration) rate.Limit {
	mustNotBeNegative("token count", n)
	if d <= 0 {
		panic(fmt.Sprintf("tokenbucket: the period must be positive, not %v", d))
	}
	return rate.Limit(float64(n) * float64(time.Second) / float64(d))
}

// A plan is a rate and a burst, in whole numbers. Tokens and time are both
// measured in units: a token costs cost of them, and a nanosecond earns gain.
// Both are at most maxFactor, so no product with an int64 nears the ceiling.
type plan struct {
	rate       rate.Limit
	burst      int
	cost, gain uint64
}

const (
	minCost   = 1 << 21 // so a unit is under a millionth of a token
	maxFactor = 1 << 62

	// maxExactGain bounds the search for an exact ratio. The greater the gain,
	// the sooner a lane's 64 bits run out.
	maxExactGain = 1 << 30

	// floatError covers the roundings between a user's fraction and ours.
	floatError = 0x1p-50
)

func newPlan(r rate.Limit, burst int) plan {
	mustBeValid(r, burst)
	p := plan{rate: min(r, rate.Inf), burst: burst, cost: minCost}
	// A rate of under one token in 146 years earns nothing, like 0.
	if interval := float64(time.Second) / math.Abs(float64(r)); interval <= maxFactor && !p.unlimited() {
		p.cost, p.gain = ratio(interval)
	}
	return p
}

// ratio returns interval as a fraction: the simplest one that it could be a
// rounding of, or failing that one just above it.
func ratio(interval float64) (cost, gain uint64) {
	// g runs through the denominators of interval's continued fraction. Rounding
	// may lead it astray, which is harmless since each is checked.
	for x, before, g := interval, 0.0, 1.0; g <= maxExactGain; {
		if c := math.RoundToEven(interval * g); math.Abs(c-interval*g) <= c*floatError {
			finer := math.Ceil(minCost / c)
			return uint64(c * finer), uint64(g * finer)
		}
		x = 1 / (x - math.Floor(x))
		before, g = g, math.Floor(x)*g+before
	}
	g := min(math.Ceil(minCost/interval), maxFactor)
	return max(uint64(interval*g)+1, minCost), uint64(g)
}

func (p *plan) is(r rate.Limit, burst int) bool {
	return p.rate == min(r, rate.Inf) && p.burst == burst
}

func (p *plan) unlimited() bool { return p.rate == rate.Inf }

func (p *plan) earnsNothing() bool { return p.gain == 0 && !p.unlimited() }

func (p *plan) tooLarge(n int) bool { return n > p.burst && !p.unlimited() }

func (p *plan) price(n int) uint128 { return product(uint64(n), p.cost) }

func (p *plan) capacity() uint128 { return p.price(p.burst) }

func (p *plan) earnings(d time.Duration) uint128 { return product(uint64(d), p.gain) }

// timeToEarn rounds up.
func (p *plan) timeToEarn(units uint128) time.Duration {
	switch {
	case units.isZero() || p.unlimited():
		return 0
	case p.gain == 0:
		return forever
	}
	d, _ := units.plus(uint128{lo: p.gain - 1}).divide(p.gain)
	return time.Duration(d.int64())
}
