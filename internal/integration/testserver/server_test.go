package testserver

import (
	"bufio"
	"database/sql"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/rapidtest"
)

func TestMain(m *testing.M) { rapidtest.Main(m) }

func TestCommitsSurviveARestart(t *testing.T) {
	for _, e := range Engines {
		t.Run(e.Name, func(t *testing.T) {
			t.Parallel()
			d := e.Start(t)
			db, err := sql.Open(e.Driver, d.DSN())
			must(t, err)
			defer db.Close()
			db.SetMaxIdleConns(0)
			for _, query := range []string{"CREATE TABLE t (n INT)", "INSERT INTO t VALUES (7)"} {
				_, err := db.Exec(query)
				must(t, err)
			}
			d.Restart(t)
			var n int
			if err := db.QueryRow("SELECT n FROM t").Scan(&n); err != nil || n != 7 {
				t.Errorf("after the restart: got %d, %v; want 7", n, err)
			}
		})
	}
}

// child runs one test in another process, where it finds TESTSERVER_CHILD set.
func child(t *testing.T, env ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(append(os.Environ(), "TESTSERVER_CHILD=1"), env...)
	return cmd
}

func TestNothingOutlivesAKilledBinary(t *testing.T) {
	if os.Getenv("TESTSERVER_CHILD") != "" {
		d := PostgreSQL.Shared(t)
		fmt.Println("up", d.Addr, d.Dir)
		time.Sleep(time.Minute)
		return
	}
	t.Parallel()
	postgresSpec(t) // skips if it is not installed
	cmd := child(t)
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	var addr, dir string
	for lines := bufio.NewScanner(out); dir == "" && lines.Scan(); {
		_, _ = fmt.Sscanf(lines.Text(), "up %s %s", &addr, &dir) // other lines do not match
	}
	must(t, cmd.Process.Kill())
	if err := cmd.Wait(); err == nil || dir == "" {
		t.Fatal("the child ended before it was killed")
	}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(dir); os.IsNotExist(err) {
			break
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s is still there", dir)
		}
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		t.Fatalf("the port is still taken: %v", err)
	}
	l.Close()
}

func TestMissingServerSkipsButFailsInCI(t *testing.T) {
	if os.Getenv("TESTSERVER_CHILD") != "" {
		Find(t, "no-such-server", "its-package")
		return
	}
	for ci, want := range map[string]string{"": "--- SKIP", "true": "--- FAIL"} {
		out, _ := child(t, "CI="+ci).CombinedOutput()
		if !strings.Contains(string(out), want) || !strings.Contains(string(out), "apt-get install its-package") {
			t.Errorf("with CI=%s, want %q and the package's name in:\n%s", ci, want, out)
		}
	}
}
