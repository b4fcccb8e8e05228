package sqlpool

import "strings"

// An effect is what a statement may leave behind. The judgment errs one way
// only: a statement is harmless if its verb is listed here and nothing in the
// rest of it is a known hazard, and everything else is unknown.
type effect uint8

const (
	opensTx        effect = 1 << iota
	endsTx                // for certain, if it is the only effect and the statement succeeds
	changesSchema         // which outdates prepared statements
	changesSession        // which costs the connection

	harmless effect = 0
	unknown         = opensTx | changesSession
)

// verdicts remembers the effects of short queries, since a program sends the same
// ones again and again. A query's length picks its slot, which costs no hashing.
type verdicts [64]struct {
	query  string
	effect effect
}

func (v *verdicts) effectOf(d dialect, query string) effect {
	if len(query) > 1<<10 {
		return d.effectOf(query)
	}
	slot := &v[len(query)%len(v)]
	if slot.query != query {
		slot.query, slot.effect = query, d.effectOf(query)
	}
	return slot.effect
}

// effectOf judges query, which may hold several statements.
func (d dialect) effectOf(query string) effect {
	l := lexer{dialect: d, rest: query}
	var all effect
	for statements := 0; l.rest != ""; {
		verb := l.next()
		for verb.is("(") {
			verb = l.next()
		}
		if verb.kind == tokenEnd {
			continue
		}
		all |= verbEffect(verb, l) | hazards(verb, &l)
		if statements++; statements > 1 {
			all &^= endsTx
		}
	}
	if l.unsure || d.doubleByte && hasAmbiguousPair(query) {
		all |= unknown
	}
	return all
}

// verbEffect judges a statement by its first words. It reads ahead in a copy of
// the lexer.
func verbEffect(verb token, l lexer) effect {
	switch {
	case verb.is("SELECT", "INSERT", "UPDATE", "DELETE", "WITH", "REPLACE", "MERGE", "VALUES", "TABLE",
		"SHOW", "EXPLAIN", "DESCRIBE", "DESC", "TRUNCATE", "GRANT", "REVOKE", "COMMENT", "RELEASE",
		"ANALYZE", "VACUUM", "OPTIMIZE", "REINDEX", "REFRESH", "NOTIFY"):
		return harmless
	case verb.is("CREATE", "RENAME"):
		return changesSchema
	case verb.is("SAVEPOINT"):
		return opensTx // in SQLite
	}

	switch second := l.next(); {
	case verb.is("ALTER") && !second.is("SESSION"),
		// In MySQL, these may take away the session's database or a table of WithInit's.
		verb.is("DROP") && (l.family != mysql || !second.is("DATABASE", "SCHEMA", "TEMPORARY")):
		return changesSchema
	case verb.is("START") && second.is("TRANSACTION"),
		// Other words begin a block of code.
		verb.is("BEGIN") && (second.kind == tokenEnd ||
			second.is("WORK", "TRANSACTION", "ISOLATION", "READ", "DEFERRED", "IMMEDIATE", "EXCLUSIVE")):
		return opensTx
	case verb.is("COMMIT", "ROLLBACK", "END"):
		if second.is("WORK", "TRANSACTION") {
			second = l.next()
		}
		switch {
		case second.kind == tokenEnd:
			return endsTx
		case second.is("TO", "AND"):
			return opensTx
		}
	case l.family == postgres:
		// These last as long as the transaction. In MySQL, LOCAL means SESSION.
		if verb.is("SET") && second.is("LOCAL", "TRANSACTION", "CONSTRAINTS") && !l.next().is(".") ||
			verb.is("LOCK", "FETCH", "MOVE", "CLOSE") ||
			verb.is("DECLARE") && !l.finds("HOLD") {
			return harmless
		}
	case l.family == sqlite && verb.is("PRAGMA"):
		if second.is("table_info", "table_xinfo", "index_list", "index_info", "index_xinfo", "foreign_key_list") ||
			l.next().kind == tokenEnd {
			return harmless
		}
	}
	return unknown
}

// finds reports whether the rest of the statement has the keyword.
func (l *lexer) finds(keyword string) bool {
	for t := l.next(); t.kind != tokenEnd; t = l.next() {
		if t.is(keyword) {
			return true
		}
	}
	return false
}

// hazards reads the rest of a statement, for what would change the session
// whatever the verb.
func hazards(verb token, l *lexer) effect {
	var (
		found    bool
		prev     = verb
		creating = verb.is("CREATE") // and not yet at the columns or the query
		setting  = verb.is("SET")
	)
	for t := l.next(); t.kind != tokenEnd; prev, t = t, l.next() {
		switch {
		case found:
		case creating && t.spells("TEMP", "TEMPORARY"), setting && outlastsTx(t):
			found = true
		case t.kind == tokenString:
		case t.kind != tokenSymbol:
			creating = t.is("CREATE") || creating && !t.is("AS", "FROM")
			found = l.hazardousName(verb, prev, t)
		case t.text == "(":
			creating = false
			found = prev.spells("get_lock", "set_limit", "load_extension") || prev.spells("set_config") && !setsLocal(*l)
		case t.text == "@":
			found = l.family == mysql // a user variable
		}
	}
	if found {
		return unknown
	}
	return harmless
}

// hazardousName judges t, which was just read.
func (l *lexer) hazardousName(verb, prev, t token) bool {
	if l.family == mysql {
		return prev.is("REPLACE") && t.is("DATABASE", "SCHEMA") // which drops it first
	}
	if t.is("INTO") {
		return !verb.is("INSERT", "REPLACE") && intoTemp(*l)
	}
	if l.family == sqlite {
		return t.is("PRAGMA") // after EXPLAIN it still applies
	}
	// Some servers need no semicolon between statements.
	if l.family == standard &&
		(t.is("BEGIN", "USE", "DECLARE", "EXEC", "EXECUTE") || t.is("SET") && !verb.is("UPDATE", "MERGE", "INSERT")) {
		return true
	}
	// PostgreSQL needs no parentheses to call a function: x.f is f(x).
	return t.spells("pg_temp", "setseed", "dblink_connect", "dblink_connect_u",
		"pg_advisory_lock", "pg_advisory_lock_shared", "pg_try_advisory_lock", "pg_try_advisory_lock_shared") ||
		t.spells("pg_settings") && !verb.is("SELECT")
}

// intoTemp reports whether the INTO that was just read makes a temporary table,
// as against filling one that is named temp.
func intoTemp(l lexer) bool {
	t := l.next()
	if t.is("GLOBAL", "LOCAL") {
		t = l.next()
	}
	return t.is("TEMP", "TEMPORARY") && !l.next().is("(", "SELECT", "AS", "USING")
}

// outlastsTx reports whether a SET LOCAL that mentions t may be felt after its
// transaction: by hiding statements from the lexer, by seeding random, or by
// making new tables temporary.
func outlastsTx(t token) bool {
	return t.spells("standard_conforming_strings", "client_encoding", "NAMES", "seed") || strings.Contains(t.text, "pg_temp")
}

// setsLocal reports whether the call of set_config whose "(" was just read is a
// harmless SET LOCAL, which takes TRUE as its last argument.
func setsLocal(l lexer) bool {
	var beforeLast, last token
	// Nested calls are each read to their end, so a limit keeps the work linear.
	for depth, n := 1, 0; n < 100; n++ {
		t := l.next()
		switch {
		case t.kind == tokenEnd, outlastsTx(t):
			return false
		case t.is("("):
			depth++
		case t.is(")"):
			if depth--; depth == 0 {
				return beforeLast.is(",") && last.is("TRUE")
			}
		}
		beforeLast, last = last, t
	}
	return false
}
