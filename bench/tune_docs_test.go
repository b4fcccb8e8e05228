//go:build !race

package bench

import (
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
)

// tune is the shell function of docs/tuning.md, with this binary for go test.
func tune(t *testing.T, args ...string) (output string, status int) {
	if runtime.GOOS == "js" {
		t.Skip("no processes here")
	}
	args = append([]string{"-test.run=^$", "-test.benchtime=1x", "-test.cpu=1", "-test.bench"}, args...)
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return string(out), cmd.ProcessState.ExitCode()
}

func readTuningDoc(t *testing.T) string {
	doc, err := os.ReadFile("../docs/tuning.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(doc)
}

func TestTuningDocShowsWhatItsCommandsPrint(t *testing.T) {
	sessions := regexp.MustCompile("(?m)^\\$ tune (.*)\n([^`]*)").FindAllStringSubmatch(readTuningDoc(t), -1)
	if len(sessions) == 0 {
		t.Fatal("found no commands")
	}
	rows := regexp.MustCompile(`(?m)^(Benchmark|#).*\n`)
	for _, s := range sessions {
		out, status := tune(t, strings.Fields(s[1])...)
		got := strings.Join(rows.FindAllString(out, -1), "")
		if status != 0 || !slices.Equal(strings.Fields(got), strings.Fields(s[2])) {
			t.Errorf("tune %s prints\n%s\nbut the page shows\n%s", s[1], out, s[2])
		}
	}
}

func TestTuningDocListsEveryFlag(t *testing.T) {
	doc := readTuningDoc(t)
	for _, f := range new(tuning).flags() {
		want := "`-" + f.name + "`"
		if f.value != "" {
			want += " | " + f.value + " |"
		}
		if !strings.Contains(doc, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
}

func TestTuneReportsABadFlagInOneLine(t *testing.T) {
	const want = "-spread \"0\": want a number from 1 to 100\n"
	if out, status := tune(t, "Tune", "-spread", "0"); out != want || status != 2 {
		t.Errorf("status %d and output %q, want 2 and %q", status, out, want)
	}
}
