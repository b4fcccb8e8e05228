package dispatcher

import (
	"context"
	"iter"
)

// A panic unwinds to the next stage only when that asks for another element, and
// a stage whose slots are all held may not ask for a long time. So it is also
// told directly, through the context that it gave its input.
//
// Only that very context counts, never one derived from it. Tasks and users' own
// stages pass on derived ones, so a panic that they recover goes no further.

// A link is the context that a Map or a ForEach gives its input.
type link struct {
	context.Context
	reader interface{ abort(*PanicError) }
}

// abortReader tells the stage that reads under ctx, if one does, that p is on
// its way.
func abortReader(ctx context.Context, p *PanicError) {
	if l, ok := ctx.(*link); ok && p != nil {
		l.reader.abort(p)
	}
}

// relink lets a panic of in reach the stage that reads under ctx, across a Batch
// or an Until.
func relink[T any](ctx context.Context, in Stream[T]) Stream[T] {
	l, ok := ctx.(*link)
	if !ok {
		return in
	}
	return func(derived context.Context) iter.Seq2[T, error] { return in(&link{derived, l.reader}) }
}
