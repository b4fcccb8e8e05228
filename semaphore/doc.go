// Package semaphore bounds how much work runs at once.
//
// A [Weighted] has a limit, and each piece of work has a weight: 1 to count
// calls, or its size in bytes to keep a memory budget. Work that fits starts at
// once. The rest waits its turn, and a heavy caller at the front is not
// overtaken by light ones behind it.
//
// # Overload
//
// By default a caller waits as long as its context allows, which suits a batch
// job. It does not suit a server. When callers come faster than they are served
// the queue grows until each reaches the front just as it gives up, and almost
// no work ends in time. [WithShedding] cures that, while still letting a short
// burst queue. [WithMaxWait] and [WithMaxWaiters] are plain bounds. All three
// refuse with [sluice.ErrOverloaded].
//
// # Coming from x/sync
//
// A program written for golang.org/x/sync/semaphore needs only its import
// changed. The main difference is that a weight above the limit fails at once
// with [sluice.ErrTooLarge], where x/sync waits for the context to end.
//
// To bound how often work starts, use package tokenbucket. To run a stream of
// tasks a few at a time, use dispatcher. To lend out things, use pool.
package semaphore
