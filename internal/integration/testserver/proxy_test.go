package testserver

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"
)

// dial returns both ends of a connection through p, which forwards to l.
func dial(t *testing.T, p *Proxy, l net.Listener) (client, server net.Conn) {
	client, err := net.Dial("tcp", p.Addr)
	must(t, err)
	server, err = l.Accept()
	must(t, err)
	t.Cleanup(func() { client.Close(); server.Close() })
	must(t, errors.Join(pass(client, server, time.Minute), pass(server, client, time.Minute)))
	return client, server
}

func pass(from, to net.Conn, within time.Duration) error {
	_, err := from.Write([]byte{1})
	if err = errors.Join(err, to.SetReadDeadline(time.Now().Add(within))); err == nil {
		_, err = to.Read(make([]byte, 1))
	}
	return err
}

func TestProxySpoilsWhatItIsToldTo(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	p := NewProxy(t, l.Addr().String())
	const brief = 30 * time.Millisecond
	want := func(what string, got, want error) {
		t.Helper()
		if !errors.Is(got, want) {
			t.Errorf("%s: got %v, want %v", what, got, want)
		}
	}

	client, server := dial(t, p, l)
	if p.Accepted() != 1 || p.Open() != 1 || p.RoundTrips() != 1 {
		t.Errorf("%d accepted, %d open and %d round trips, want 1 of each", p.Accepted(), p.Open(), p.RoundTrips())
	}
	p.SetPresent(Hang)
	want("a dropped request", pass(client, server, brief), os.ErrDeadlineExceeded)
	want("a dropped reply", pass(server, client, brief), os.ErrDeadlineExceeded)

	client, server = dial(t, p, l) // a new connection is spared
	p.SetPresent(Fault{Delay: brief})
	start := time.Now()
	if err := pass(client, server, time.Minute); err != nil || time.Since(start) < brief {
		t.Errorf("a delayed request gave %v after %v", err, time.Since(start))
	}

	p.SetPresent(Fault{CutOnReply: true})
	want("the request before a cut", pass(client, server, time.Minute), nil)
	want("its reply", pass(server, client, time.Minute), io.EOF)

	client, _ = dial(t, p, l)
	p.Cut()
	_, err = client.Read(make([]byte, 1))
	want("a read after Cut", err, io.EOF)
}
