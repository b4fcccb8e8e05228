package redislimit

import (
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"
)

const minRate, maxRate = 1e-8, 1e12

// A plan is a rate and a burst in whole numbers: gain tokens every per
// microseconds. That is never above the rate asked for, and less than one part
// in a million below it, and gain*per stays far under 2^53.
type plan struct{ gain, per, burst int64 }

func newPlan(r rate.Limit, burst int) (plan, error) {
	switch {
	case !(r >= minRate && r <= maxRate): // NaN too
		return plan{}, fmt.Errorf("redislimit: the rate must be from %v to %v a second, not %v", minRate, maxRate, r)
	case burst < 1 || int64(burst) > maxCount:
		return plan{}, fmt.Errorf("redislimit: the burst must be from 1 to %d, not %d", maxCount, burst)
	}
	// The larger of the two is made at least fine, and takes the rounding.
	const fine, second = 4e6, 1e6
	var gain, per float64
	if r := float64(r); r <= second {
		gain = math.Ceil(r * fine / second)
		per = math.Ceil(gain * second / r)
	} else {
		per = math.Ceil(fine * second / r)
		gain = math.Floor(per * r / second)
	}
	return plan{int64(gain), int64(per), int64(burst)}, nil
}

// A balance is what a bucket held at some moment: tokens and part/per of another,
// with pause microseconds to go before it earns again.
type balance struct{ tokens, part, pause int64 }

// maxDelay is beyond any real wait, yet leaves room to add the clock.
const maxDelay = 200 * 365 * 24 * time.Hour

// delay returns how long b takes to reach n tokens, rounded up. n is a float
// because a queue's total can overflow an int64.
func (p plan) delay(b balance, n float64) time.Duration {
	lack := max((n-float64(b.tokens))*float64(p.per)-float64(b.part), 0)
	us := float64(b.pause) + math.Ceil(lack/float64(p.gain))
	return time.Duration(min(us, float64(maxDelay/time.Microsecond))) * time.Microsecond
}
