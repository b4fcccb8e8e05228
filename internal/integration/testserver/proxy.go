package testserver

import (
	"net"
	"sync"
	"testing"
	"time"
)

// A Fault is what a Proxy does to a connection. The zero value is no fault.
type Fault struct {
	DropRequests bool          // discard what the client sends
	DropReplies  bool          // discard what the server sends
	CutOnReply   bool          // close both ends in place of passing on a reply
	Delay        time.Duration // hold each piece this long, in either direction
}

// Hang is the Fault of a network that loses everything and says nothing.
var Hang = Fault{DropRequests: true, DropReplies: true}

// A Proxy forwards TCP connections to a server, and spoils them on request. When
// one end closes, it closes the other. It is safe for concurrent use.
type Proxy struct {
	Addr string // where clients connect

	target string
	done   chan struct{}
	wg     sync.WaitGroup

	mu       sync.Mutex
	links    map[*link]struct{} // nil once the test has ended
	fault    Fault              // for the links to come
	accepted int
	trips    int
}

type link struct {
	client, server net.Conn

	// Guarded by Proxy.mu.
	fault Fault
	asked bool // the client spoke last
}

// NewProxy forwards to target until the test ends.
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	p := &Proxy{Addr: l.Addr().String(), target: target, done: make(chan struct{}), links: map[*link]struct{}{}}
	p.wg.Go(func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			p.wg.Go(func() { p.serve(client) })
		}
	})
	t.Cleanup(func() {
		l.Close()
		close(p.done)
		p.mu.Lock()
		p.cutLocked()
		p.links = nil
		p.mu.Unlock()
		p.wg.Wait()
	})
	return p
}

// Set applies f to every connection, present and future.
func (p *Proxy) Set(f Fault) {
	p.mu.Lock()
	p.fault = f
	p.mu.Unlock()
	p.SetPresent(f)
}

// SetPresent applies f to the connections that are open now, and not to new ones.
func (p *Proxy) SetPresent(f Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.fault = f
	}
}

// Cut closes both ends of the connections that are open now.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cutLocked()
}

func (p *Proxy) cutLocked() {
	for l := range p.links {
		l.close()
	}
}

// Accepted counts the connections that have been forwarded.
func (p *Proxy) Accepted() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

// Open counts the connections that are open now.
func (p *Proxy) Open() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.links)
}

// RoundTrips counts the times that the server has answered a client, however
// many pieces the request and the reply came in.
func (p *Proxy) RoundTrips() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.trips
}

func (p *Proxy) serve(client net.Conn) {
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		client.Close()
		return
	}
	l := &link{client: client, server: server}
	p.mu.Lock()
	if p.links == nil {
		p.mu.Unlock()
		l.close()
		return
	}
	l.fault = p.fault
	p.links[l] = struct{}{}
	p.accepted++
	p.mu.Unlock()

	p.wg.Go(func() { p.pump(l, client, server) })
	p.pump(l, server, client)

	p.mu.Lock()
	delete(p.links, l)
	p.mu.Unlock()
}

func (p *Proxy) pump(l *link, from, to net.Conn) {
	defer l.close()
	request := from == l.client
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		p.mu.Lock()
		f := l.fault
		if l.asked && !request {
			p.trips++
		}
		l.asked = request
		p.mu.Unlock()

		switch {
		case !request && f.CutOnReply:
			return
		case request && f.DropRequests, !request && f.DropReplies:
			continue
		case f.Delay > 0:
			select {
			case <-time.After(f.Delay):
			case <-p.done:
			}
		}
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}

func (l *link) close() {
	l.client.Close()
	l.server.Close()
}
