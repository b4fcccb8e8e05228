// Package rapidtest holds the TestMain that every package's tests share.
package rapidtest

import (
	"flag"
	"testing"

	"go.uber.org/goleak"
	_ "pgregory.net/rapid" // defines -rapid.seed
)

// Main runs the tests with a fixed seed for rapid, and fails them if a
// goroutine outlives them. The command line is parsed later, so -rapid.seed=0
// still asks for a random seed.
func Main(m *testing.M, opts ...goleak.Option) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m, opts...)
}
