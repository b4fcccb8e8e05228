// Package httplimit puts limits on both ends of net/http.
//
// A server that accepts every request answers none of them in time once it is
// overloaded. Refusing a request costs far less than serving it, so a server
// that refuses the excess early keeps serving the rest. There are two reasons
// to refuse, and a middleware for each:
//
//   - [Throttle] answers 429 to a client that is over its own rate.
//   - [Limit] answers 503 when the server as a whole has no room.
//
// Put Throttle outside, so that a greedy client takes no place in the queue.
// Leave health checks and metrics outside both: they matter most under overload.
//
// On the client, [Transport] keeps requests within what the far side allows, and
// holds them all back when it asks for a pause.
//
// The limits themselves come from the packages semaphore and tokenbucket, or
// from redislimit when many processes share one. To retry requests, run them
// through package dispatcher, with the delay that [RetryAfter] reads.
package httplimit
