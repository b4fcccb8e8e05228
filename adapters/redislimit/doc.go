// Package redislimit keeps one limit across many processes, on Redis or Valkey,
// single or clustered.
//
// Processes that name the same key share the limit. A [Bucket] is a shared rate
// and a [sluice.Pacer], a [Keyed] is a shared rate for each of many clients, and
// a [Semaphore] is a shared bound on work under way and a [sluice.Gate]. Make
// each once in a process and let its goroutines share it: callers who come
// together then share a round trip. None needs closing.
//
// The server decides, on its own clock, and no token is fetched before a caller
// asks for it. It stores only what has been used, and each call brings its own
// rate, burst or limit, so new ones apply as soon as they are deployed.
//
// # When the server is away
//
// A round trip that fails, or has no answer within [WithTimeout], starts an
// outage. The limiter's callers, waiters included, then get [sluice.ErrUnavailable]
// at once, and nothing is admitted except by [WithFallback]. One probe at a time
// looks for the server's return; if the Client sits on it for five timeouts, it is
// abandoned for a new one.
//
// A call returns when its context ends, even if the [Client] takes no notice.
// A call that is cancelled, or that the Client sends twice, may waste tokens, or
// a permit for the length of a lease. It never makes any.
//
// # A limit, not a lock
//
// If the server loses a key to a restart, a failover or an eviction, a bucket
// starts full and unpaused. A semaphore starts empty, and its holders are not
// cancelled until their next renewal. Until then the limit can be exceeded, so
// do not rely on it for mutual exclusion.
//
// A key that holds another program's value, or a format newer than this release
// knows, is left as it is. Calls on it fail with an error that says so and is
// not an outage. The page docs/many-processes.md gives the format.
//
// Within one process, use tokenbucket and semaphore, which need no server.
package redislimit
