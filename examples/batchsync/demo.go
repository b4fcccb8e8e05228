package main

// This file is what lets the program run with no database and no API at hand.
// A real job needs none of it.

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice/sluice/adapters/httplimit"
	"github.com/sluice/sluice/examples/internal/database"
	"github.com/sluice/sluice/tokenbucket"
)

// fillIfMissing gives an SQLite database a users table with n pending rows,
// unless it has one. It is one transaction, so a kill leaves no half of a table.
func fillIfMissing(ctx context.Context, db *database.DB, n int) (filled bool, err error) {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return false, err
	}
	defer tx.Rollback() //nolint:errcheck // after Commit it has nothing to do

	var columns int
	if err := tx.QueryRowContext(ctx, "SELECT COUNT(*) FROM pragma_table_info('users')").Scan(&columns); err != nil || columns > 0 {
		return false, err
	}
	if _, err := tx.ExecContext(ctx, "CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT, payload TEXT, status TEXT NOT NULL)"); err != nil {
		return false, err
	}
	if _, err := tx.ExecContext(ctx, `
		WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids)
		INSERT INTO users SELECT id, 'user' || id || '@example.com', 'profile of user ' || id, 'pending' FROM ids LIMIT ?`, n); err != nil {
		return false, err
	}
	return true, tx.Commit()
}

// The stand-in's faults.
const (
	quotaCallers = 20  // its quota is what this many callers at once would use
	failOneIn    = 200 // calls, at random
	rejectOneIn  = 500 // users, always the same
)

// standIn is an API that takes latency over each call.
func standIn(latency time.Duration, faults bool) http.Handler {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var u user
		if err := json.NewDecoder(r.Body).Decode(&u); err != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		select {
		case <-time.After(latency):
		case <-r.Context().Done():
			return
		}
		switch {
		case faults && u.ID%rejectOneIn == 0:
			w.WriteHeader(http.StatusUnprocessableEntity)
		case faults && rand.N(failOneIn) == 0:
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	if !faults {
		return handler
	}
	quota := tokenbucket.New(quotaCallers*rate.Every(max(latency, time.Microsecond)), 10*quotaCallers)
	return httplimit.Throttle(func(*http.Request) (tokenbucket.Decision, error) {
		return quota.TryTake(1), nil
	})(handler)
}
