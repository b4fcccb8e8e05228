package main

import (
	"context"
	"fmt"
	"iter"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/examples/internal/database"
	"github.com/sluice/sluice/pool"
)

const (
	pageSize  = 500         // rows read at a time
	dbTimeout = time.Minute // to read a page or save a chunk
)

// connections describes the pool under the database: one connection for each
// saver and one for the reader, each pinged before every loan.
var connections = pool.Config{MaxSize: savers + 1, CheckAfter: time.Nanosecond}

// A user is a row, and the body of its request. A NULL is sent as null.
type user struct {
	ID      int64   `json:"id"`
	Email   *string `json:"email"`
	Payload *string `json:"payload"`
}

type status string

const (
	synced status = "synced"
	failed status = "failed"
)

// A result is what became of a user.
type result struct {
	id     int64
	status status
}

// A table is this copy's shard of the users table.
type table struct {
	db    *database.DB
	shard shard

	synced, failed atomic.Int64 // rows saved as such
}

// fromPending is the end of a query for the shard's pending rows.
func (t *table) fromPending() string {
	from := "FROM users WHERE status = 'pending'"
	if t.shard.of > 1 {
		from += fmt.Sprintf(" AND ABS(id %% %d) = %d", t.shard.of, t.shard.number-1)
	}
	return from
}

func (t *table) countPending(ctx context.Context) (n int64, err error) {
	if err := t.db.QueryRowContext(ctx, "SELECT COUNT(*) "+t.fromPending()).Scan(&n); err != nil {
		return 0, fmt.Errorf("reading users: %w", err)
	}
	return n, nil
}

// pending yields the pending users in order of id.
//
// It reads a page at a time, because a query left open for the whole job would
// pin a snapshot: SQLite would lock the savers out or let its log grow without
// end, PostgreSQL could not vacuum, and MySQL would hang up on a slow reader.
func (t *table) pending(ctx context.Context) iter.Seq2[user, error] {
	return func(yield func(user, error) bool) {
		var after *int64
		for {
			page, err := t.readPage(ctx, after)
			if err != nil {
				if ctx.Err() != nil {
					err = ctx.Err() // each driver has its own words for a cancel
				}
				yield(user{}, fmt.Errorf("reading users: %w", err))
				return
			}
			for _, u := range page[:min(len(page), pageSize)] {
				if !yield(u, nil) {
					return
				}
			}
			if len(page) <= pageSize {
				return
			}
			after = new(page[pageSize-1].ID)
		}
	}
}

// readPage reads the page that follows the given id, or the first for nil. It
// reads one row more, to see that the page's last id is unique too.
func (t *table) readPage(ctx context.Context, after *int64) ([]user, error) {
	ctx, cancel := context.WithTimeout(ctx, dbTimeout)
	defer cancel()
	query, args := "SELECT id, email, payload "+t.fromPending(), []any{}
	if after != nil {
		query, args = query+" AND id > ?", append(args, *after)
	}
	rows, err := t.db.QueryContext(ctx, t.db.Rebind(query+" ORDER BY id LIMIT ?"), append(args, pageSize+1)...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()

	page := make([]user, 0, pageSize+1)
	for rows.Next() {
		var u user
		if err := rows.Scan(&u.ID, &u.Email, &u.Payload); err != nil {
			return nil, err
		}
		if len(page) > 0 && page[len(page)-1].ID == u.ID {
			// The result of one would be saved for both.
			return nil, fmt.Errorf("two rows have the id %d, which must be unique", u.ID)
		}
		page = append(page, u)
	}
	return page, rows.Err()
}

// save records a chunk of results. Doing so twice is harmless, so it can be
// retried even when a commit's answer was lost.
func (t *table) save(ctx context.Context, chunk []result) error {
	ids := map[status][]any{}
	for _, r := range chunk {
		ids[r.status] = append(ids[r.status], r.id)
	}
	if err := t.update(ctx, ids); err != nil {
		return fmt.Errorf("saving %d results: %w", len(chunk), err)
	}
	t.synced.Add(int64(len(ids[synced])))
	t.failed.Add(int64(len(ids[failed])))
	return nil
}

// update sets the statuses in one transaction, which borrows a connection from
// the pool for as long as it lasts.
func (t *table) update(ctx context.Context, ids map[status][]any) error {
	tx, err := t.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // after Commit it has nothing to do

	for status, ids := range ids {
		query := "UPDATE users SET status = ? WHERE status = 'pending' AND id IN (?" + strings.Repeat(", ?", len(ids)-1) + ")"
		if _, err := tx.ExecContext(ctx, t.db.Rebind(query), append([]any{string(status)}, ids...)...); err != nil {
			return err
		}
	}
	return tx.Commit()
}
