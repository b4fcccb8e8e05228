package httplimit

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

const (
	longestObeyed  = time.Hour
	longestAdvised = 24 * time.Hour
)

// RetryAfter returns the delay that a response's Retry-After header asks for,
// and whether it has a valid one: a whole number of seconds, or a date in any of
// the three forms of RFC 9110.
//
// A date counts from the response's Date header, if it has one, so that the two
// clocks need not agree. A date in the past gives 0. The delay is at most an
// hour, so that one faulty response cannot stop a client for good.
func RetryAfter(h http.Header) (time.Duration, bool) {
	value := strings.Trim(h.Get("Retry-After"), " \t")
	if value == "" {
		return 0, false
	}
	if strings.Trim(value, "0123456789") == "" {
		// Digits can only be out of range, and that gives the largest value.
		seconds, _ := strconv.ParseUint(value, 10, 32)
		return min(time.Duration(seconds)*time.Second, longestObeyed), true
	}
	then, err := http.ParseTime(value)
	if err != nil {
		return 0, false
	}
	now, err := http.ParseTime(h.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return min(max(then.Sub(now), 0), longestObeyed), true
}

// formatRetryAfter rounds up, so that a client who obeys is never early, and
// never says 0, which would invite it straight back.
func formatRetryAfter(d time.Duration) string {
	d = min(max(d, time.Second), longestAdvised)
	return strconv.Itoa(int((d + time.Second - 1) / time.Second))
}
