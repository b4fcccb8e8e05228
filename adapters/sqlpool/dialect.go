package sqlpool

import (
	"context"
	"fmt"
	"slices"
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
	doubleByte   bool // text outside ASCII cannot be read a byte at a time
	alwaysInTx   bool // autocommit is off, or COMMIT begins the next transaction
}

const (
	askPostgres = "SELECT current_setting('standard_conforming_strings') || ' ' || current_setting('client_encoding')"
	askMySQL    = "SELECT CONCAT_WS(' ', IF(@@autocommit AND @@completion_type = 'NO_CHAIN', '-', 'IN_TX'), @@sql_mode, @@character_set_client)"
)

// askDialect tries a question that only one family can answer after another.
// PostgreSQL's is first, since it would log the others as errors.
func (s *session) askDialect(ctx context.Context) (dialect, error) {
	if modes, err := s.ask(ctx, askPostgres); err == nil {
		return dialect{family: postgres, singleEscape: strings.HasPrefix(modes, "off"), doubleByte: doubleByte(modes)}, nil
	}
	if modes, err := s.ask(ctx, askMySQL); err == nil {
		escapes := !strings.Contains(modes, "NO_BACKSLASH_ESCAPES")
		return dialect{
			family:       mysql,
			singleEscape: escapes,
			doubleEscape: escapes && !strings.Contains(modes, "ANSI_QUOTES"),
			doubleByte:   doubleByte(modes),
			alwaysInTx:   strings.HasPrefix(modes, "IN_TX"),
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

// doubleByte reports whether modes names a character set in which the second
// byte of a character may look like punctuation.
func doubleByte(modes string) bool {
	charset := strings.ToLower(modes[strings.LastIndexByte(modes, ' ')+1:])
	return slices.Contains([]string{"big5", "cp932", "gb18030", "gbk", "johab", "shift_jis_2004", "sjis"}, charset)
}
