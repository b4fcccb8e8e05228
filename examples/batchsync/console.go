package main

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
	"golang.org/x/time/rate"
)

// A console writes messages to a file and, if that is a terminal, keeps a
// progress bar below them.
type console struct {
	out      *os.File
	warnings rate.Sometimes

	mu  sync.Mutex
	bar *progressbar.ProgressBar // nil unless one is showing
}

func newConsole(out *os.File) *console {
	return &console{out: out, warnings: rate.Sometimes{First: 10, Interval: 5 * time.Second}}
}

// say writes one line.
func (c *console) say(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.bar != nil {
		_ = c.bar.Clear() // the next tick draws it again
	}
	fmt.Fprintln(c.out, "batchsync:", strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " "))
}

// warn is say for what can happen to every row: after the first few lines it
// lets one through now and then.
func (c *console) warn(format string, args ...any) {
	c.warnings.Do(func() { c.say(format, args...) })
}

// showProgress draws done() out of total until hide is called.
func (c *console) showProgress(total int64, done func() int64) (hide func()) {
	if total == 0 || !term.IsTerminal(int(c.out.Fd())) {
		return func() {}
	}
	bar := progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(c.out),
		progressbar.OptionSetWidth(24), // at full width, an echoed ^C would wrap the line
		progressbar.OptionShowCount(),
		progressbar.OptionShowIts(),
		progressbar.OptionSetItsString("rows"),
		progressbar.OptionClearOnFinish())

	quit := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		for tick := time.Tick(100 * time.Millisecond); ; {
			c.mu.Lock()
			c.bar = bar
			_ = bar.Set64(min(done(), total)) // rows may have been added since the count
			c.mu.Unlock()
			select {
			case <-tick:
			case <-quit:
				return
			}
		}
	})
	return func() {
		close(quit)
		drawing.Wait()
		c.mu.Lock()
		defer c.mu.Unlock()
		_ = bar.Clear()
		c.bar = nil
	}
}
