package tokenbucket

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
)

// A sink notes the largest write, and accepts at most limit bytes of each.
type sink struct{ largest, limit int }

func (s *sink) Write(p []byte) (int, error) {
	s.largest = max(s.largest, len(p))
	if s.limit > 0 {
		return min(len(p), s.limit), nil
	}
	return len(p), nil
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

var text = strings.Repeat("0123456789", 100)

func TestReaderPaysATokenAByte(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		took := timed(func() {
			got, err := io.ReadAll(NewReader(t.Context(), iotest.DataErrReader(strings.NewReader(text)), New(100, 100)))
			is(t, err, nil)
			equal(t, "text", string(got), text)
		})
		equal(t, "time", took, 9*time.Second)
		is(t, iotest.TestReader(NewReader(t.Context(), strings.NewReader(text), New(100, 7)), []byte(text)), nil)
	})
}

func TestWriterSplitsByBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got strings.Builder
		s := &sink{}
		took := timed(func() {
			n, err := io.WriteString(NewWriter(t.Context(), io.MultiWriter(s, &got), New(100, 300)), text)
			is(t, err, nil)
			equal(t, "written", n, len(text))
		})
		equal(t, "time", took, 7*time.Second)
		equal(t, "largest write", s.largest, 300)
		equal(t, "text", got.String(), text)

		_, err := io.WriteString(NewWriter(t.Context(), s, New(rate.Inf, 0)), text)
		is(t, err, nil)
		equal(t, "largest unlimited write", s.largest, len(text))
	})
}

func TestShortWriteIsRefunded(t *testing.T) {
	b := New(0, 100)
	n, err := io.WriteString(NewWriter(t.Context(), &sink{limit: 30}, b), text)
	is(t, err, io.ErrShortWrite)
	equal(t, "written", n, 30)
	equal(t, "tokens", b.Stats().Tokens, 70)
}

func TestEmptyWriteIsPassedOnForNothing(t *testing.T) {
	r, w := io.Pipe()
	r.Close()
	ctx, cancel := context.WithCancel(t.Context())
	paced := NewWriter(ctx, w, New(0, 0))
	_, err := paced.Write(nil)
	is(t, err, io.ErrClosedPipe)
	cancel()
	_, err = paced.Write(nil)
	is(t, err, context.Canceled)
}

func TestTransfersOutliveAShrinkingBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := drained(100, 1000)
		time.AfterFunc(time.Second, func() { b.SetRate(100, 100) })
		took := timed(func() {
			n, err := NewReader(t.Context(), strings.NewReader(text), b).Read(make([]byte, 1000))
			is(t, err, nil)
			equal(t, "read", n, 1000)
		})
		equal(t, "time", took, 10*time.Second)
	})
}

func TestBurstZeroFailsTransfers(t *testing.T) {
	_, err := io.WriteString(NewWriter(t.Context(), &sink{}, New(1, 0)), text)
	is(t, err, sluice.ErrTooLarge)
	_, err = io.ReadAll(NewReader(t.Context(), strings.NewReader(text), New(1, 0)))
	is(t, err, sluice.ErrTooLarge)
}

func TestFailedReadKeepsItsBytesAndPaysForThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), ms)
		defer cancel()
		b, broken := drained(1, 10), errors.New("broken")
		r := NewReader(ctx, readerFunc(func(p []byte) (int, error) { return len(p), broken }), b)
		for _, want := range []int{10, 0} {
			n, err := r.Read(make([]byte, 50))
			is(t, err, context.DeadlineExceeded)
			equal(t, "read", n, want)
			equal(t, "has the reader's error", errors.Is(err, broken), want > 0)
			equal(t, "tokens", b.Stats().Tokens, -10)
		}
	})
}

func TestNothingMovesInAPauseOrAfterCancel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, source, s := New(rate.Inf, 0), strings.NewReader(text), &sink{}
		read := func(ctx context.Context) error { _, err := io.ReadAll(NewReader(ctx, source, b)); return err }
		write := func(ctx context.Context) error { _, err := io.WriteString(NewWriter(ctx, s, b), text); return err }
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		is(t, read(ended), context.Canceled)
		is(t, write(ended), context.Canceled)
		b.PauseFor(time.Hour)
		is(t, start(t.Context(), read).outcome(), errPending)
		is(t, start(t.Context(), write).outcome(), errPending)
		equal(t, "unread", source.Len(), len(text))
		equal(t, "written", s.largest, 0)
	})
}
