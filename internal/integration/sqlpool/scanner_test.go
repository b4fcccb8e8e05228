package sqlpool_test

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/adapters/sqlpool"
)

// The server is the oracle: a change is put among strings and comments full of
// each other's delimiters, and whatever it makes of that, the next borrower must
// not see it.
func TestNoTextSmugglesStatePastTheServersOwnParser(t *testing.T) {
	type grammar struct {
		pieces        []string // in which ~ stands for noise
		change, probe string
	}
	grammars := map[string]grammar{
		mariadb: {
			[]string{",'~'", `,"~"`, ",1 `a~`", "/*~*/", "#~\n", "-- ~\n", ",1--1"},
			",@v := 'changed'", "SELECT @v",
		},
		postgres: {
			[]string{",'~'", ",E'~'", `,1 "a~"`, ",$$~$$", ",$a$~$a$", "/*~*/", "--~\n", ",1#1"},
			",set_config('app.v', 'changed', false)", "SELECT current_setting('app.v', true)",
		},
		sqlite: {
			[]string{",'~'", `,1 "a~"`, ",1 `a~`", ",1 [a~]", "/*~*/", "--~\n"},
			";CREATE TEMP TABLE changed (n);SELECT 1", "SELECT MAX(name) FROM temp.sqlite_schema",
		},
	}
	noise := rapid.SliceOfN(rapid.SampledFrom([]string{"'", `"`, "`", `\`, "--", "#", "/*", "*/", "$$", "[", "\r", " "}), 0, 2)

	onAll(t, func(t *target) {
		g := grammars[t.name]
		// The probe of MariaDB names a user variable, which would cost the connection.
		db := t.open(config(1), sqlpool.WithTrusted(func(query string) bool { return query == g.probe }))
		pieces := rapid.SliceOfN(rapid.Custom(func(r *rapid.T) string {
			return strings.Replace(rapid.SampledFrom(g.pieces).Draw(r, "piece"), "~", strings.Join(noise.Draw(r, "noise"), ""), 1)
		}), 0, 2)
		accepted := 0
		rapid.Check(t.T, func(r *rapid.T) {
			before, after := strings.Join(pieces.Draw(r, "before"), ""), strings.Join(pieces.Draw(r, "after"), "")
			// The last line closes whatever a wrong reading has left open.
			query := "SELECT 1" + before + g.change + after + "\n-- " + strings.Join(noise.Draw(r, "end"), "")
			if _, err := db.Exec(query); err == nil {
				accepted++
			}
			if got := t.value(db, g.probe); got != "" {
				db.RetireAll()
				r.Fatalf("after %q the next borrower saw %q", query, got)
			}
		})
		if accepted == 0 {
			t.Error("the server refused every query")
		}
	})
}
