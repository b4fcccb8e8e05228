package main

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/internal/database"
)

func TestAChunkIsSavedWholeOrNotAtAll(t *testing.T) {
	withUsers(t, 3, func(t *testing.T, db *database.DB) {
		execute(t, db, `CREATE TRIGGER one_only BEFORE UPDATE ON users
			WHEN EXISTS (SELECT 1 FROM users WHERE status <> 'pending') BEGIN SELECT RAISE(ABORT, 'one only'); END`)
		users := simulate(t, db, nil).users
		wantText(t, fmt.Sprint(users.save(t.Context(), []result{{1, synced}, {2, failed}})), "one only")
		wantCounts(t, statuses(t, db), counts{"pending": 3})
		if n := users.synced.Load() + users.failed.Load(); n != 0 {
			t.Errorf("%d rows count as saved", n)
		}
	})
}

func TestRowsAreReadLazilyAndNoQueryStaysOpen(t *testing.T) {
	withUsers(t, 2*pageSize, func(t *testing.T, db *database.DB) {
		var last user
		for u, err := range simulate(t, db, nil).users.pending(t.Context()) {
			check(t, err)
			if n := db.PoolStats().InUse; n != 0 {
				t.Fatalf("%d connections are held between rows", n)
			}
			if last = u; u.ID == pageSize {
				execute(t, db, "UPDATE users SET email = 'new' WHERE id > ?", pageSize)
			}
		}
		if last.ID != 2*pageSize || *last.Email != "new" {
			t.Errorf("the last row is %d, %s", last.ID, *last.Email)
		}
	})
}

func TestOddRowsArriveAsTheyAre(t *testing.T) {
	withUsers(t, 0, func(t *testing.T, db *database.DB) {
		for _, row := range [][]any{
			{int64(math.MinInt64), nil, nil, "pending"},
			{0, "", "'); DROP TABLE users; -- ?", "pending"},
			{1, "zoë@例.test", "\"\\\r\n\x00😀", "pending"},
			{2, "a", []byte("caf\xe9"), "pending"},
			{3, "a", "b", "on hold"},
			{int64(math.MaxInt64), 12, []byte("bytes"), "pending"},
		} {
			execute(t, db, "INSERT INTO users VALUES (?, ?, ?, ?)", row...)
		}
		api := &recorder{}
		check(t, simulate(t, db, api, "-limit", "1").run(t.Context(), t.Context()))

		var got []string
		for _, c := range api.calls {
			got = append(got, c.body)
		}
		if want := []string{
			`{"id":-9223372036854775808,"email":null,"payload":null}`,
			`{"id":0,"email":"","payload":"'); DROP TABLE users; -- ?"}`,
			`{"id":1,"email":"zoë@例.test","payload":"\"\\\r\n\u0000😀"}`,
			`{"id":9223372036854775807,"email":"12","payload":"bytes"}`,
		}; !slices.Equal(got, want) {
			t.Errorf("sent:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		wantCounts(t, statuses(t, db), counts{"synced": 4, "failed": 1, "on hold": 1})
	})
}

func TestARepeatedIDIsRefused(t *testing.T) {
	for _, id := range []int{1, pageSize - 1, pageSize, pageSize + 1, 2 * pageSize} {
		withUsers(t, 2*pageSize, func(t *testing.T, db *database.DB) {
			execute(t, db, "ALTER TABLE users RENAME TO keyed")
			execute(t, db, "CREATE TABLE users AS SELECT * FROM keyed")
			execute(t, db, "INSERT INTO users VALUES (?, 'twin', '', 'pending')", id)
			api := &recorder{}
			err := simulate(t, db, api).run(t.Context(), t.Context())

			wantText(t, fmt.Sprint(err), fmt.Sprint("the id ", id, ","))
			var saved int
			check(t, db.QueryRow("SELECT COUNT(*) FROM users WHERE status <> 'pending'").Scan(&saved))
			if saved != len(api.calls) {
				t.Errorf("with %d repeated, %d rows were sent and %d saved", id, len(api.calls), saved)
			}
		})
	}
}

func TestAStatusSetMeanwhileIsKept(t *testing.T) {
	withUsers(t, 2, func(t *testing.T, db *database.DB) {
		api := &recorder{answer: func(call) int {
			execute(t, db, "UPDATE users SET status = 'deleted' WHERE id = 1")
			return http.StatusOK
		}}
		check(t, simulate(t, db, api, "-limit", "1").run(t.Context(), t.Context()))
		wantCounts(t, statuses(t, db), counts{"deleted": 1, "synced": 1})
	})
}
