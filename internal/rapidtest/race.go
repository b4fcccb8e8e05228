//go:build race

package rapidtest

// Race reports whether the race detector is on. It makes a sync.Pool drop
// values at random, and uses memory of its own.
const Race = true
