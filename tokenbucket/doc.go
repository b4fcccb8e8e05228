// Package tokenbucket bounds how often work starts.
//
// A [Bucket] earns tokens at a steady rate and holds at most burst of them.
// Work spends tokens: one for a call, or one for each row or byte. So in any
// span of t seconds at most burst + rate*t tokens are granted, net of refunds.
//
// A server refuses what is over the limit, with [Bucket.Allow] or
// [Bucket.TryTake]. A client waits its turn, with [Bucket.Wait], and obeys the
// far side with [Bucket.PauseFor]. [Keyed] gives each user or address a bucket
// of its own. [NewReader] and [NewWriter] limit bandwidth.
//
// A bucket does not shed. If callers with deadlines keep coming faster than the
// rate, its queue grows until each is served with no time left for its work. So
// in a server, bound the queue with [WithMaxWaiters], or do not wait.
//
// # Precision
//
// The arithmetic is in integers and does not drift. A rate is read to 15 digits,
// so that a third of a token a second means one every 3 s exactly. From one a
// day to 1e10 a second, a token comes at most one part in a million late, and
// never early.
//
// Timers are coarser than that: one set for 100 µs may take a millisecond. What
// a bucket earns beyond its burst while a waiter's timer is overdue is therefore
// kept as credit, up to 5 ms worth. Only Wait and WaitN can spend it, and it
// lapses after 5 ms. That is the only slack in the bound above, and the reason
// why 10,000 a second at burst 1 delivers 10,000.
//
// # Coming from x/time
//
// Rates are [rate.Limit] values, and Allow, Wait and WaitN mean what they do
// there. There are no reservations: a waiter takes its tokens when it is
// served, so one who gives up costs nothing, and a new rate reaches those who
// are waiting. No method takes a time; test with testing/synctest. A bucket may
// be made anywhere, but once it is used, it belongs to that bubble or to none.
//
// To bound how much work runs at once, use package semaphore. To share a rate
// among processes, use adapters/redislimit.
package tokenbucket
