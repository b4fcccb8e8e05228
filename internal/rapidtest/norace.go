//go:build !race

package rapidtest

// Race reports whether the race detector is on.
const Race = false
