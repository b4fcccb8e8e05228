package httplimit

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/tokenbucket"
)

var errOverRate = fmt.Errorf("httplimit: %w: the client is over its rate", sluice.ErrOverloaded)

// Throttle returns middleware that asks take about each request, and runs the
// handler if the decision is OK. take chooses the bucket and the cost: most
// often one token from a [tokenbucket.Keyed], under the request's [ClientKey] or
// its account. Throttle takes [WithRefusal], and panics if take is nil.
//
// Nothing queues. A request over its rate gets 429 Too Many Requests, with the
// decision's delay as its Retry-After, in whole seconds from 1 to a day, rounded
// up. The error that WithRefusal sees matches [sluice.ErrOverloaded] and carries
// the exact delay.
//
// If take fails, the client is not to blame, and gets 503 as from [Limit]. To
// keep serving while a shared limiter is away, fall back to a local one inside
// take, as the example does.
func Throttle(take func(*http.Request) (tokenbucket.Decision, error), opts ...Option) func(http.Handler) http.Handler {
	if take == nil {
		panic("httplimit: Throttle needs a take function, not nil")
	}
	refusal := configure("Throttle", opts, "WithRefusal").refusal
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch d, err := take(r); {
			case err != nil:
				refusal.send(w, r, http.StatusServiceUnavailable, err)
			case !d.OK:
				refusal.send(w, r, http.StatusTooManyRequests, sluice.WithRetryAfter(errOverRate, d.RetryAfter))
			default:
				next.ServeHTTP(w, r)
			}
		})
	}
}

// ClientKey names the peer that sent r, for a limit per client. The key is its
// IPv4 address, or the /64 network of its IPv6 address, since one subscriber can
// use every address in that. Peers with no IP address, as on a Unix socket, share
// a key if they share a RemoteAddr.
//
// ClientKey reads no header, because a client can put what it likes there.
// Behind a proxy, then, every request has the proxy's key. The example shows how
// to take the word of a proxy that you trust.
func ClientKey(r *http.Request) string {
	// Every IPv6 address has two colons or more, and nothing else needs parsing.
	if host, rest, _ := strings.Cut(r.RemoteAddr, ":"); !strings.Contains(rest, ":") {
		return host
	}
	peer, err := netip.ParseAddrPort(r.RemoteAddr)
	addr := peer.Addr()
	if err != nil {
		// Middleware for proxies often leaves an address with no port.
		if addr, err = netip.ParseAddr(r.RemoteAddr); err != nil {
			return r.RemoteAddr
		}
	}
	if addr.Is4In6() {
		return addr.Unmap().String()
	}
	var buf [len("ffff:ffff:ffff:ffff::/64")]byte
	return string(netip.PrefixFrom(addr, 64).Masked().AppendTo(buf[:0]))
}
