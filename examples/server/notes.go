package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"regexp"
	"strings"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/examples/internal/database"
	"github.com/sluice/sluice/tokenbucket"
)

const maxIDs = 20

// validID matches what rand.Text makes.
var validID = regexp.MustCompile(`^[A-Z2-7]{1,64}$`)

type note struct {
	ID   string `json:"id"`
	Text string `json:"text"`
}

type notes struct {
	db      *database.DB
	writes  *tokenbucket.Bucket
	lookups dispatcher.Counters
}

func (n *notes) createTable(ctx context.Context) error {
	create := "CREATE TABLE IF NOT EXISTS sluice_notes (id VARCHAR(64) PRIMARY KEY, body TEXT NOT NULL)"
	if n.db.Dialect == database.MySQL {
		create += " CHARACTER SET utf8mb4"
	}
	if _, err := n.db.ExecContext(ctx, create); err != nil {
		return fmt.Errorf("cannot create the table: %w", err)
	}
	return nil
}

func (n *notes) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /notes", n.create)
	mux.HandleFunc("GET /notes/{id}", n.getOne)
	mux.HandleFunc("GET /notes", n.getMany)
	return mux
}

func (n *notes) create(w http.ResponseWriter, r *http.Request) {
	var in note
	body, _ := io.ReadAll(r.Body) // readBody has it in memory
	// PostgreSQL cannot store a NUL.
	if json.Unmarshal(body, &in) != nil || in.Text == "" || strings.ContainsRune(in.Text, 0) {
		replyError(w, http.StatusBadRequest, `want {"text": "..."}, not empty and with no NUL`)
		return
	}
	in.ID = rand.Text()
	if err := n.insert(r.Context(), in); err != nil {
		replyFailure(w, r, err)
		return
	}
	w.Header().Set("Location", "/notes/"+in.ID)
	reply(w, http.StatusCreated, in)
}

func (n *notes) getOne(w http.ResponseWriter, r *http.Request) {
	found, err := n.find(r.Context(), r.PathValue("id"))
	if err != nil {
		replyFailure(w, r, err)
		return
	}
	reply(w, http.StatusOK, found)
}

// getMany fans out, two lookups at a time so that one request cannot take the
// whole pool. One query with IN would do here; this is the shape for lookups
// that cannot be joined.
func (n *notes) getMany(w http.ResponseWriter, r *http.Request) {
	ids := r.URL.Query()["id"]
	if len(ids) == 0 || len(ids) > maxIDs {
		replyError(w, http.StatusBadRequest, fmt.Sprintf("want 1 to %d id parameters", maxIDs))
		return
	}
	lookups := dispatcher.Map(dispatcher.FromSlice(ids), 2, n.find,
		dispatcher.WithDrainOnError(), // a query that is cancelled can cost its connection
		dispatcher.WithCounters(&n.lookups))
	found, err := dispatcher.Collect(r.Context(), lookups)
	if err != nil {
		replyFailure(w, r, err)
		return
	}
	reply(w, http.StatusOK, found)
}

func (n *notes) insert(ctx context.Context, in note) error {
	if err := n.writes.Wait(ctx); err != nil {
		return err
	}
	_, err := n.db.ExecContext(ctx, n.db.Rebind("INSERT INTO sluice_notes (id, body) VALUES (?, ?)"), in.ID, in.Text)
	return err
}

func (n *notes) find(ctx context.Context, id string) (note, error) {
	found := note{ID: id}
	if !validID.MatchString(id) {
		return found, sql.ErrNoRows
	}
	err := n.db.QueryRowContext(ctx, n.db.Rebind("SELECT body FROM sluice_notes WHERE id = ?"), id).Scan(&found.Text)
	return found, err
}

// replyFailure keeps the text of err from the client.
func replyFailure(w http.ResponseWriter, r *http.Request, err error) {
	status := http.StatusInternalServerError
	switch {
	case errors.Is(err, sql.ErrNoRows):
		status = http.StatusNotFound
	case errors.Is(err, sluice.ErrOverloaded):
		// Nothing reached the database, so it is safe to try again. The metrics
		// count these; to log each would add to the load.
		status = http.StatusServiceUnavailable
		w.Header().Set("Retry-After", "1")
	case r.Context().Err() != nil:
		// Out of time, or the client has gone. A write may still have been made,
		// so this invites no retry.
		status = http.StatusGatewayTimeout
	default:
		slog.Error("request failed", "route", r.Pattern, "err", err)
	}
	replyError(w, status, http.StatusText(status))
}

func replyError(w http.ResponseWriter, status int, text string) {
	reply(w, status, map[string]string{"error": text})
}

func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client has gone
}
