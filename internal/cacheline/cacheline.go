// Package cacheline holds what the lock-free fast paths know about the hardware.
package cacheline

// Size is the padding that keeps two words from sharing a cache line.
const Size = 64

// BackOff idles for about a microsecond. Call it after losing a race for a word:
// cores that take turns spend most of their time moving its line, so all gain if
// the winner keeps it for a few more calls.
//
// It does not yield, which would put the caller, and whatever it holds, behind
// every runnable goroutine. Nor does it watch the clock, which stands still under
// synctest.
func BackOff() {
	for range 4000 {
	}
}
