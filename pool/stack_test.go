package pool

import "testing"

// A pop or a push that was held up between its load and its swap must fail,
// even though the same resource is on top again.
func TestStackNeverShowsTheSameWordTwice(t *testing.T) {
	var s stack[int]
	r := new(resource[int])
	s.enrolLocked(r)
	s.word.Store(frozen - 2*oneVersion) // so that the version wraps
	s.push(r)
	seen := map[uint64]bool{s.word.Load(): true}
	for range 3 {
		for name, change := range map[string]func(){
			"pop and push":    func() { s.push(s.pop()) },
			"freeze and thaw": func() { s.freeze(); s.thaw(0) },
		} {
			change()
			w := s.word.Load()
			if top, _ := s.top(w); seen[w] || w&frozen != 0 || top != r {
				t.Fatalf("after %s the word is %#x", name, w)
			}
			seen[w] = true
		}
	}
}
