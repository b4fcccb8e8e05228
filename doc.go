// Package sluice keeps a program from taking on more work than it, or what it
// calls, can carry.
//
// The work is done by four packages, each with one kind of limit:
//
//   - [github.com/sluice/sluice/semaphore] bounds how much runs at once.
//   - [github.com/sluice/sluice/tokenbucket] bounds how often it starts.
//   - [github.com/sluice/sluice/dispatcher] runs a stream of tasks, a few
//     at a time, and reads no further ahead than it must.
//   - [github.com/sluice/sluice/pool] lends out a few costly resources
//     and keeps them healthy.
//
// None of them imports another. This package holds what they share: the errors,
// and the [Gate] and [Pacer] interfaces through which they plug together.
//
// # Rules that hold everywhere
//
// A call that can block takes a context. If the context ends before the grant,
// the call fails and takes nothing. Close is the exception: it always closes,
// and its context bounds only the wait for work under way.
//
// Waiters of equal standing are served in the order they came, and a call that
// does not block never overtakes them. A change of limit, rate or size reaches
// those who are already waiting.
//
// Load and data give errors. A mistake in the program, such as a negative
// weight, panics before any state changes, or is returned by a constructor that
// has an error result.
//
// Your hooks, tasks and sources never run under one of this module's locks, and
// a panic or [runtime.Goexit] in them loses no capacity.
//
// No goroutine runs while nothing is under way, and everything works in a
// [testing/synctest] bubble. A value that keeps time belongs to the bubble that
// made it.
package sluice
