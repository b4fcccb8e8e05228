// Package pool lends out things that are costly to make, such as connections,
// to one holder at a time.
//
// [Hooks] say how to make, check, reset and close a resource, and a [Config]
// says how many may be alive. [Pool.Do] lends one for the length of a function.
// [Pool.Acquire] returns a [Lease], for a loan that outlasts one.
//
// # The pool does the slow work
//
// A caller never dials. It joins a queue, first come, first served, and takes
// whichever comes first: a new resource or a returned one. If it gives up, the
// resource that was being made is kept for the next caller. Closing happens in
// the background too, and so does checking while callers are queued. So a
// caller who gives up waiting wastes nothing, and an overloaded pool keeps its
// resources and goes on lending at full capacity. Those whom it cannot serve
// within [Config.MaxWait] get [sluice.ErrOverloaded].
//
// # Overload and deadlines
//
// If callers give up sooner than MaxWait, lasting overload would have each
// served just before its deadline, its work cut short and its resource closed.
// The pool stops that at the first sign: a caller spent over half its time in the
// queue, and after its deadline the resource was discarded or failed Reset or
// Check. From then on a waiter who is past half its time is shed, with
// ErrOverloaded, unless it is the only one. That lasts for a second, and after
// that until the queue is empty.
//
// Shedding may refuse a caller who would just have made it. The loans that were
// late at its onset are still lost, and it cannot save work that needs over half
// the deadline. To lose no resource, keep MaxWait below the callers' deadline by
// at least the length of a loan.
//
// # Keep the lease
//
// A lease that is dropped without being ended does not cost the pool a slot for
// good. The garbage collector finds it, and the pool closes the resource and
// logs the leak. So keep the lease for as long as you use its value, as
// "defer lease.Release()" does, or take the value out with [Lease.Detach].
//
// That is a safety net, and it is only as prompt as the collector. It misses a
// dropped lease for as long as the resource points to it, or the program keeps
// an ended lease of the same resource; so zero a Lease that a long-lived value
// holds, once it has ended. The net is off in a pool made inside a synctest
// bubble, which the collector may not reach into. [Config.LeakAfter] reports
// leases that are held too long, reachable or not, and says who took them.
//
// To put a pool under database/sql, use package adapters/sqlpool. To bound work
// that needs no resource, use semaphore. For cheap values that may be dropped
// at any time, use [sync.Pool].
package pool
