package redislimit

import (
	"context"
	"sync"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice/tokenbucket"
)

// A Keyed is a shared bucket for each of any number of keys, such as users or
// addresses. The server forgets a key a second after its bucket is full again,
// and the process keeps nothing between calls. It is safe for concurrent use.
//
// An outage covers only the keys whose round trips failed, so the rest are served
// while one node of a cluster is down. Once 16 keys in a row have failed, it covers
// them all, until the server answers for any.
type Keyed struct {
	prefix string

	mu    sync.Mutex
	lines map[keyedSuffix]*keyedLine // of the keys with calls under way

	spares sync.Pool // of idle lines
}

type keyedLine struct {
	line
	callers int // guarded by Keyed.mu
}

// NewKeyed returns the family of buckets named prefix. Each has the rate and burst
// given, within the bounds of [NewBucket]. It does not contact the server.
func NewKeyed(c Client, prefix string, r rate.Limit, burst int, opts ...Option) (*Keyed, error) {
	cfg, err := newConfig("Keyed", c, "prefix", prefix, opts)
	if err != nil {
		return nil, err
	}
	p, err := newPlan(r, burst)
	if err != nil {
		return nil, err
	}
	k := &Keyed{prefix: keyedPrefix(prefix), lines: map[keyedSuffix]*keyedLine{}}
	link := newLink(c, cfg)
	k.spares.New = func() any { return &keyedLine{line: line{link: link, plan: p}} }
	return k, nil
}

// TryTake is [Bucket.TryTake] on the bucket of key, which may be any bytes. The
// server stores a key of up to 128 bytes as it is, and the hash of a longer one.
func (k *Keyed) TryTake(ctx context.Context, key string, n int) (tokenbucket.Decision, error) {
	s := suffixOf(key) // so that nothing under the lock takes longer for a huge key
	l := k.join(s)
	defer k.leave(s, l)
	return l.ask(ctx, request{n: int64(n)})
}

func (k *Keyed) join(s keyedSuffix) *keyedLine {
	k.mu.Lock()
	defer k.mu.Unlock()
	l := k.lines[s]
	if l == nil {
		l = k.spares.Get().(*keyedLine)
		l.key = keyedKey(k.prefix, s)
		k.lines[s] = l
	}
	l.callers++
	return l
}

func (k *Keyed) leave(s keyedSuffix, l *keyedLine) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if l.callers--; l.callers > 0 {
		return
	}
	delete(k.lines, s)
	l.q.Lock()
	defer l.q.Unlock()
	if !l.busy { // else another key's callers would wait for its trip, and share its errors
		k.spares.Put(l)
	}
}
