package sqlpool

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
		// MySQL leaves a session that drops its database without one.
		verb.is("DROP") && (l.family != mysql || !second.is("DATABASE", "SCHEMA")):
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
	)
	for t := l.next(); t.kind != tokenEnd; prev, t = t, l.next() {
		switch {
		case found, t.kind == tokenString:
		case t.kind != tokenSymbol:
			if t.is("CREATE") || t.is("INTO") && l.family != mysql && !verb.is("INSERT", "REPLACE") && !prev.is("INSERT", "MERGE") {
				creating = true
			} else if creating && t.is("AS", "FROM") {
				creating = false
			}
			found = creating && t.spells("TEMP", "TEMPORARY") || l.hazardousName(verb, t)
		case t.text == "(":
			creating = false
			found = prev.spells("get_lock", "setseed", "dblink_connect", "dblink_connect_u", "load_extension",
				"pg_advisory_lock", "pg_advisory_lock_shared", "pg_try_advisory_lock", "pg_try_advisory_lock_shared") ||
				prev.spells("set_config") && !endsInTrue(*l)
		case t.text == "@":
			found = l.family == mysql // a user variable
		}
	}
	if found {
		return unknown
	}
	return harmless
}

func (d dialect) hazardousName(verb, t token) bool {
	switch d.family {
	case postgres:
		return t.spells("pg_temp") || t.spells("pg_settings") && !verb.is("SELECT")
	case sqlite:
		return t.is("PRAGMA") // after EXPLAIN it still applies
	case standard:
		// Some servers need no semicolon between statements.
		return t.is("BEGIN", "USE", "DECLARE", "EXEC", "EXECUTE") || t.is("SET") && !verb.is("UPDATE", "MERGE", "INSERT")
	}
	return false
}

// endsInTrue reports whether the call whose "(" was just read has TRUE as its last
// argument, which makes set_config a SET LOCAL.
func endsInTrue(l lexer) bool {
	var beforeLast, last token
	// Nested calls are each read to their end, so a limit keeps the work linear.
	for depth, n := 1, 0; n < 100; n++ {
		t := l.next()
		switch {
		case t.kind == tokenEnd:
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
