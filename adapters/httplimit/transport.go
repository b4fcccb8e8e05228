package httplimit

import (
	"context"
	"net/http"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/semaphore"
)

// Transport returns a RoundTripper that takes each request through the gate of
// [WithGate], then the pacer of [WithPacer], and then sends it with base. A nil
// base means [http.DefaultTransport]. Each hop of a redirect is a request.
//
// The wait lasts as long as the request's context and the client's Timeout
// allow. If the gate or the pacer refuses, nothing is sent, the request's body
// is closed, and the error is theirs.
//
// A request holds its slot in the gate until the response's body is closed,
// fails or is read to its end, or the request's context ends. A response with no
// body and no trailers to come holds none. The body of a 101 Switching Protocols
// stays writable, and as it outlives the context, so does its slot.
//
// Watching the context costs a [context.AfterFunc] for each response with a body,
// unless the context cannot end. Without it, a caller who cancels and leaves the
// body open, which net/http forgives, would take a slot away for good.
//
// When a 429 or a 503 has a [RetryAfter], the pacer is paused for that long, if
// it has a PauseFor method. That holds back everyone who uses the pacer, so give
// each upstream a Transport and a pacer of its own. The response is returned as
// it came: Transport never retries.
func Transport(base http.RoundTripper, opts ...Option) http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
	}
	c := configure("Transport", opts, "WithGate", "WithPacer")
	t := &transport{base: base, gate: c.gate, pacer: c.pacer}
	if sem, ok := c.gate.(*semaphore.Weighted); ok {
		t.gate = &plainGate{sem, func(error) { sem.Release(1) }}
	}
	return t
}

type transport struct {
	base  http.RoundTripper
	gate  sluice.Gate  // may be nil
	pacer sluice.Pacer // may be nil
}

// A plainGate is a semaphore for a caller who takes a weight of 1 and leaves
// exactly once, so that one leave can serve every request.
type plainGate struct {
	sem   *semaphore.Weighted
	leave func(error)
}

func (g *plainGate) Enter(ctx context.Context, _ int64) (context.Context, func(error), error) {
	return ctx, g.leave, g.sem.Acquire(ctx, 1)
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.gate == nil {
		return t.paceAndSend(req)
	}
	inner, leave, err := t.gate.Enter(req.Context(), 1)
	if err != nil {
		return refuseRequest(req, err)
	}
	outcome, bodyHolds := errPanicked, false
	defer func() {
		if !bodyHolds {
			leave(outcome)
		}
	}()
	// A semaphore gives back the context that it was given. For other gates there
	// is no asking: == panics on some types of context.
	_, sameContext := t.gate.(*plainGate)
	if !sameContext {
		req = req.WithContext(inner)
	}
	resp, outcome := t.paceAndSend(req)
	switch {
	case outcome != nil:
	case hasBody(req, resp):
		resp.Body, bodyHolds = holdUntilDone(inner, resp, leave), true
	case !sameContext && resp.ProtoMajor >= 2 && resp.Body != nil:
		// The stream may still be open, and a read of it would fail once leave
		// has cancelled inner.
		resp.Body = emptyBody{http.NoBody, resp.Body}
	}
	return resp, outcome
}

func (t *transport) paceAndSend(req *http.Request) (*http.Response, error) {
	if t.pacer != nil {
		if err := t.pacer.WaitN(req.Context(), 1); err != nil {
			return refuseRequest(req, err)
		}
	}
	resp, err := t.base.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	// This comes before the slot is freed, so the next in line meets the pause.
	if resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode == http.StatusServiceUnavailable {
		pacer, canPause := t.pacer.(interface{ PauseFor(time.Duration) })
		if d, _ := RetryAfter(resp.Header); canPause && d > 0 {
			pacer.PauseFor(d)
		}
	}
	return resp, nil
}

// refuseRequest closes the body, as a RoundTripper must. It does not wrap err,
// because url.Error's Timeout method does not unwrap.
func refuseRequest(req *http.Request, err error) (*http.Response, error) {
	if req.Body != nil {
		req.Body.Close()
	}
	return nil, err
}

// CloseIdleConnections lets the http.Client method of that name reach base.
func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}
