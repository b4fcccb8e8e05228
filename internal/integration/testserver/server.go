// Package testserver starts throwaway servers on loopback for tests, and puts
// a faulty network in front of them.
//
// A test that needs a server which is not installed is skipped, with the name
// of the package to install. Under CI=true it fails instead.
//
// No server or file outlives the test binary, however that ends: each has a
// shell watching a pipe from the binary, which cleans up when the pipe closes.
package testserver

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// A Spec says how to run one kind of server.
type Spec struct {
	// Setup is a command that prepares dir before the first start. It may be nil.
	Setup func(dir string) []string
	// Command runs the server in the foreground, on 127.0.0.1:port, with its
	// files in dir and its log on standard output or standard error.
	Command func(dir, port string) []string
	// Ready is what the log says once the server accepts connections.
	Ready string
	// Signal ends the server at once. The default is KILL.
	Signal string
	// NotAsRoot makes root run the commands as the user nobody.
	NotAsRoot bool
}

// A Server is a server process with an address and a directory of its own, both
// of which it keeps across restarts. Its methods are for one goroutine at a time.
type Server struct {
	Addr string // 127.0.0.1:port
	Dir  string

	spec    Spec
	janitor *exec.Cmd
	keepDir *os.File // Dir is removed once no process has this open

	supervisor *exec.Cmd // nil while stopped
	keepAlive  io.Closer // closing this ends the server
}

const (
	janitorScript = `read _; rm -rf "$0"`

	// A background command's input is /dev/null, so the pipe goes by way of 4.
	supervisorScript = `exec 4<&0
"$@" & server=$!
(read _ <&4; kill -s "$0" $server) & watcher=$!
wait $server
kill $watcher 2>/dev/null
echo "` + exitMark + `"`

	exitMark = "testserver: the server has exited"
)

// Find returns the path of a program that is on PATH or in a directory matching
// one of the patterns. Without it the test is skipped, or fails under CI=true,
// and is told to install the Debian package pkg.
func Find(t testing.TB, program, pkg string, patterns ...string) string {
	t.Helper()
	candidates := []string{program}
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(pattern, program))
		slices.Reverse(matches) // the latest version first
		candidates = append(candidates, matches...)
	}
	for _, c := range candidates {
		if path, err := exec.LookPath(c); err == nil {
			return path
		}
	}
	give := t.Skipf
	if os.Getenv("CI") == "true" {
		give = t.Fatalf
	}
	give("%s not found: install it with apt-get install %s", program, pkg)
	return ""
}

// Start runs a server until the test ends, and returns when it is ready.
func Start(t testing.TB, spec Spec) *Server {
	t.Helper()
	s := prepare(t, spec)
	t.Cleanup(s.remove)
	s.Start(t)
	return s
}

// prepare makes a stopped server, which lasts as long as it is reachable.
func prepare(t testing.TB, spec Spec) *Server {
	t.Helper()
	if spec.Signal == "" {
		spec.Signal = "KILL"
	}
	dir, err := os.MkdirTemp("", "sluice-server-")
	must(t, err)
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()

	s := &Server{Dir: dir, spec: spec, keepDir: w}
	s.janitor = s.command(t, "sh", "-c", janitorScript, dir)
	s.janitor.Stdin, s.janitor.ExtraFiles = r, nil
	must(t, s.janitor.Start())

	if spec.Setup != nil {
		if out, err := s.command(t, spec.Setup(dir)...).CombinedOutput(); err != nil {
			s.remove()
			t.Fatalf("testserver: setup: %v\n%s", err, out)
		}
	}
	s.Addr = freeAddr(t)
	return s
}

func (s *Server) command(t testing.TB, argv ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir = s.Dir
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	cmd.ExtraFiles = []*os.File{s.keepDir}
	must(t, isolate(cmd, s.spec.NotAsRoot))
	return cmd
}

// Start runs a stopped server again, and returns when it is ready.
func (s *Server) Start(t testing.TB) {
	t.Helper()
	if s.supervisor != nil {
		return
	}
	log, err := os.Create(s.logPath())
	must(t, err)
	defer log.Close()

	_, port, _ := net.SplitHostPort(s.Addr)
	argv := append([]string{"sh", "-c", supervisorScript, s.spec.Signal}, s.spec.Command(s.Dir, port)...)
	cmd := s.command(t, argv...)
	cmd.Stdout, cmd.Stderr = log, log
	s.keepAlive, err = cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	s.supervisor = cmd

	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(10 * time.Millisecond) {
		switch text := s.Log(); {
		case strings.Contains(text, exitMark) || time.Now().After(deadline):
			s.Stop()
			t.Fatalf("testserver: %s did not start:\n%s", argv[4], text)
		case strings.Contains(text, s.spec.Ready):
			return
		}
	}
}

// Stop ends the server abruptly, as a crash would, and waits until it is gone.
func (s *Server) Stop() {
	if s.supervisor == nil {
		return
	}
	s.keepAlive.Close()
	_ = s.supervisor.Wait() // the shell's status says nothing about the server
	s.supervisor = nil
}

// Restart is Stop, then Start.
func (s *Server) Restart(t testing.TB) {
	t.Helper()
	s.Stop()
	s.Start(t)
}

// Log returns what the server has printed since it last started.
func (s *Server) Log() string {
	text, _ := os.ReadFile(s.logPath())
	return string(text)
}

func (s *Server) logPath() string { return filepath.Join(s.Dir, "server.log") }

func (s *Server) remove() {
	s.Stop()
	s.keepDir.Close()
	_ = s.janitor.Wait() // a directory left behind fails no test
}

// freeAddr picks a port below those that systems give to outgoing connections,
// since one of these could take it while the server is down.
func freeAddr(t testing.TB) string {
	t.Helper()
	var err error
	for range 100 {
		addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(10000+rand.IntN(10000)))
		var l net.Listener
		if l, err = net.Listen("tcp", addr); err == nil {
			l.Close()
			return addr
		}
	}
	must(t, fmt.Errorf("no free port: %w", err))
	return ""
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testserver: %v", err)
	}
}
