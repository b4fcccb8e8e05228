// Package dispatcher runs a stream of tasks a few at a time, and reads no
// further ahead than it must.
//
// A [Stream] is a recipe: nothing happens until someone ranges over it. Start
// with a source such as [FromSlice], add stages with [Map] and [Batch], and end
// with [ForEach], [Collect] or a loop over [Stream.All]:
//
//	pages := dispatcher.Map(dispatcher.FromSlice(urls), 5, fetch)
//	for page, err := range pages.All(ctx) {
//		// One result or one error for each URL, in the order of urls.
//	}
//
// Demand and the context go in at the end and flow up to the source. So a slow
// consumer slows the source, memory stays flat however long the stream is, and
// when the loop or the call returns, every task has ended and the source's
// deferred calls have run. (They may run before the last tasks end, so a task
// should not use what the source closes.)
//
// For a handful of unlike tasks, use errgroup. To bound work that arrives on
// goroutines of its own, as a server's requests do, use package semaphore.
//
// # Errors and panics
//
// An error is an element of the stream, and more elements may follow it. Map
// yields a task's failure as an [*ItemError] and goes on. ForEach and Collect
// stop at the first error. [WithOnError] and [WithDrainOnError] change that.
//
// A panic in a task or a source cancels the tasks of every stage, waits for
// them, and is raised again in the caller's goroutine as a [*PanicError]. It
// crosses a stage of your own, which may recover it, only when that asks for its
// next element. A panic in the body of your own loop passes unchanged.
//
// A task that calls [runtime.Goexit], as t.Fatal does, fails its item and is not
// retried.
//
// # Two ways to stop
//
// A break or a cancelled context aborts. Tasks see their context end, and items
// in flight may be dropped. A stream whose context has ended finishes with the
// context's error, so it never looks complete.
//
// [Until] and [WithDrainOnError] drain. Nothing more is taken, and what has
// been taken goes through that stage and all later ones, retries included.
// Items that wait at a gate or a pacer have been taken too, so a drain is as
// slow as those are. Earlier stages abort, so put both ways to drain at the head
// of a pipeline.
//
// # Attempts
//
// An item holds one of its stage's slots from the moment it is taken until its
// last attempt ends. Each attempt passes [WithGate], [WithPacer] and
// [WithBefore], in that order; then [WithTimeout] starts and the task runs.
// At most 32 items wait for their first pass of the gate and the pacer, so a
// slow rate holds the source back however high the limit is.
//
// If the gate or the pacer refuses with [sluice.ErrOverloaded] or
// [sluice.ErrUnavailable], and [WithRetry] has attempts left, the item tries
// again. Any other refusal is not the item's fault and would meet the next item
// too. So the refused item is left out, the stage drains, and it ends with the
// first refusal, which is not an ItemError.
package dispatcher
