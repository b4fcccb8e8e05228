package sqlpool

import (
	"strings"
	"testing"
)

var dialects = map[string]dialect{
	"my":  {family: mysql, singleEscape: true, doubleEscape: true},
	"pg":  {family: postgres},
	"lit": {family: sqlite},
	"std": {family: standard},
}

const all = "my pg lit std"

var judged = []struct {
	in    string
	want  effect
	query string
}{
	{all, harmless, ""},
	{all, harmless, " ;; -- SET x"},
	{all, harmless, "select temp, 'SET x; BEGIN', \"a;b\" from t where a = 'it''s';"},
	{all, harmless, "((SELECT 1) UNION (SELECT 2))"},
	{all, harmless, "/* USE x */ UPDATE t SET a = 1; DELETE FROM t"},
	{all, harmless, "INSERT INTO temp (a) VALUES ($1), (?), (:a)"},
	{all, harmless, "WITH c AS (SELECT 1) INSERT INTO temp SELECT * FROM c"},
	{all, harmless, "SELECT get_lock FROM t"},
	{all, harmless, "RELEASE SAVEPOINT s"},
	{all, changesSchema, "CREATE TABLE readings (temp REAL)"},
	{all, changesSchema, "CREATE VIEW v AS SELECT temp FROM readings"},
	{all, changesSchema, "ALTER TABLE t ADD a INT; DROP TABLE t"},
	{all, opensTx, "BEGIN"},
	{all, opensTx, "START TRANSACTION READ ONLY"},
	{all, opensTx, "SAVEPOINT s"},
	{all, opensTx, "COMMIT WORK AND CHAIN"},
	{all, opensTx, "ROLLBACK TO s"},
	{all, opensTx, "COMMIT; BEGIN"},
	{all, endsTx, "commit;"},
	{all, endsTx, "ROLLBACK TRANSACTION"},
	{all, unknown, "COMMIT RELEASE"},
	{all, unknown, "BEGIN NOT ATOMIC"},
	{all, unknown, "SET x = 1"},
	{all, unknown, "SELECT 1; USE x"},
	{all, unknown, "CALL p()"},
	{all, unknown, "ALTER SESSION"},
	{all, unknown, "FROBNICATE"},
	{all, unknown, `"SELECT" 1`},
	{all, unknown, "ſELECT 1"},
	{all, unknown, "SELECT 'open"},
	{all, unknown, "SELECT 1 /* open"},
	{all, unknown, "SELECT 1\x00"},
	{all, unknown | changesSchema, "CREATE GLOBAL TEMPORARY TABLE t (a INT)"},

	{"my", harmless, "SELECT @@version, 'a@b', `c@d`, 'e\\'@f', \"g\\\"@h\" # @i"},
	{"my", harmless, `SELECT /*+ hint */ 'a\\', 'b'`},
	{"my", unknown, "SELECT @@version, @v"},
	{"my", unknown, "SELECT 1--@v"},
	{"my", unknown, "SELECT `Get_Lock` /**/ ('l', 1)"},
	{"my std", unknown, "SELECT /*M!100000 1 */"},
	{"my", unknown, "DROP DATABASE shop"},
	{"my", unknown, "DROP TEMPORARY TABLE t"},
	{"my", unknown | changesSchema, "CREATE OR REPLACE DATABASE shop"},
	{"my", unknown, "SELECT 1 AS ['], @v -- '"},
	{"my", unknown, "SELECT 1 --\xa0'\n, @v -- '"},
	{"my lit std", unknown, "SET LOCAL x = 1"},
	{"my lit std", unknown, "SET TRANSACTION READ ONLY"},
	{"my lit std", unknown, "LOCK TABLE t"},

	{"pg", harmless, "SET LOCAL app.x = 1; SET CONSTRAINTS ALL DEFERRED; LOCK TABLE t"},
	{"pg", harmless, "DECLARE c CURSOR FOR SELECT 1; FETCH c; CLOSE c"},
	{"pg", harmless, `SELECT a @> b, c #> d, '\', E'\'; SET x', $$; SET x$$, $a$ $$; SET x $a$, e$$ /* /* */ ; SET x */`},
	{"pg", harmless, "SELECT set_config('a', f($1, 2), TRUE), pg_advisory_xact_lock(1) FROM pg_settings"},
	{"pg", harmless, "SELECT a INTO t FROM temp"},
	{"pg", unknown, "SELECT set_config('a', f($1, TRUE), $2)"},
	{"pg", unknown, "SELECT set_config('a', set_config('b', 'c', false), true)"},
	{"pg", unknown, "SELECT E'a'\n'\\''; SET x --'"},
	{"pg", unknown, `SELECT U&"set\005fconfig"('a', 'b', false)`},
	{"pg", unknown, "SELECT $a$ $b$"},
	{"pg", harmless, "INSERT INTO t (seed) VALUES ('pg_temp'); MERGE INTO temp USING t ON TRUE"},
	{"pg std", unknown, "SELECT merge INTO LOCAL TEMP t"},
	{"pg std", unknown, "SELECT t.id.pg_advisory_lock FROM t"},
	{"pg", unknown, "SET LOCAL client_encoding = 'SJIS'"},
	{"pg", unknown, "SELECT set_config('search_path', $$pg_temp, public$$, true)"},

	{"lit", harmless, "SELECT @name, [a;b], '\\'; PRAGMA user_version; PRAGMA table_info(t)"},
	{"lit", unknown, "EXPLAIN PRAGMA foreign_keys = 1"},
	{"lit", unknown | changesSchema, "CREATE TABLE 'temp'.t (a)"},
	{"lit", unknown, "PRAGMA main.cache_size = 1"},

	{"std", unknown, "SELECT 1 SET NOCOUNT ON"},
	{"std", unknown, "SELECT 1 INTO #t"},
	{"std", unknown, `SELECT '\', '\'`},
	{"std", unknown, "SELECT $$a$$"},
	{"std", unknown, "SELECT 1 /* /* */ */"},
}

func TestStatementsAreJudgedByTheirDialect(t *testing.T) {
	for _, c := range judged {
		for name := range strings.FieldsSeq(c.in) {
			if got := dialects[name].effectOf(c.query); got != c.want {
				t.Errorf("%s: %q has effect %04b, want %04b", name, c.query, got, c.want)
			}
		}
	}
}

func TestJudgingAllocatesNothing(t *testing.T) {
	for name, d := range dialects {
		if n := testing.AllocsPerRun(10, func() {
			for _, c := range judged {
				d.effectOf(c.query)
			}
		}); n != 0 {
			t.Errorf("%s: %v allocations", name, n)
		}
	}
}

func FuzzNoTextHidesAStatement(f *testing.F) {
	for _, c := range judged {
		f.Add(c.query)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for name, d := range dialects {
			// What follows is either seen, or within something that never ends.
			if d.effectOf(text+"\n;SET x")&changesSession == 0 {
				t.Errorf("%s: %q hides a SET", name, text)
			}
			if d.effectOf(text+"\n;BEGIN")&opensTx == 0 {
				t.Errorf("%s: %q hides a BEGIN", name, text)
			}
			if lost := d.effectOf(text) &^ d.effectOf("SELECT 1;"+text+"\n;SELECT 1"); lost&^endsTx != 0 {
				t.Errorf("%s: among other statements, %q loses effect %04b", name, text, lost)
			}

			quoted := strings.ReplaceAll(text, "'", "''")
			if d.singleEscape {
				quoted = strings.ReplaceAll(quoted, `\`, `\\`)
			}
			if d.family != standard && d.effectOf("SELECT '"+quoted+"'") != harmless {
				t.Errorf("%s: %q has an effect from within quotes", name, text)
			}
		}
	})
}

func BenchmarkJudge(b *testing.B) {
	for name, query := range map[string]string{
		"select": "SELECT id, name, email, created_at FROM users WHERE tenant_id = ? AND status = 'active' ORDER BY id LIMIT 50",
		"bulk":   "INSERT INTO users (id, name) VALUES " + strings.Repeat("(12345, 'Some Name'), (?, ?), ", 5000) + "(?, ?)",
	} {
		b.Run(name, func(b *testing.B) {
			d := dialects["my"]
			b.SetBytes(int64(len(query)))
			for b.Loop() {
				d.effectOf(query)
			}
		})
	}
}
