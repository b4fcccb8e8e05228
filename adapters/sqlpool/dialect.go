package sqlpool

import (
	"context"
	"fmt"
	"strings"
)

type family uint8

const (
	standard family = iota // a server that was not recognized
	mysql
	postgres
	sqlite
)

// A dialect is how one session reads SQL. A statement that changes it costs the
// session, so it holds for as long as it matters.
type dialect struct {
	family       family
	singleEscape bool // a backslash escapes within '...'
	doubleEscape bool // and within "..."
	alwaysInTx   bool // autocommit is off, or COMMIT begins the next transaction
}

// askDialect tries a question that only one family can answer after another.
// PostgreSQL's is first, since it would log the others as errors.
func (s *session) askDialect(ctx context.Context) (dialect, error) {
	if conforming, err := s.ask(ctx, "SELECT current_setting('standard_conforming_strings')"); err == nil {
		return dialect{family: postgres, singleEscape: conforming != "on"}, nil
	}
	const modes = "SELECT CONCAT(@@sql_mode, IF(@@autocommit AND @@completion_type = 'NO_CHAIN', '', ',IN_TX'))"
	if modes, err := s.ask(ctx, modes); err == nil {
		escapes := !strings.Contains(modes, "NO_BACKSLASH_ESCAPES")
		return dialect{
			family:       mysql,
			singleEscape: escapes,
			doubleEscape: escapes && !strings.Contains(modes, "ANSI_QUOTES"),
			alwaysInTx:   strings.HasSuffix(modes, "IN_TX"),
		}, nil
	}
	if _, err := s.ask(ctx, "SELECT sqlite_version()"); err == nil {
		return dialect{family: sqlite}, nil
	}
	// The questions may have failed because the connection did.
	err := ctx.Err()
	if err == nil {
		err = s.ping(ctx)
	}
	if err != nil {
		return dialect{}, fmt.Errorf("sqlpool: new connection: %w", err)
	}
	return dialect{family: standard}, nil
}
