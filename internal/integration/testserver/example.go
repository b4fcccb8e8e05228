package testserver

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// BuildExample compiles a program of the examples module into a temporary file,
// which remove deletes. It is for the TestMain of a package beside this one, and
// panics if it fails.
func BuildExample(name string) (binary string, remove func()) {
	dir, err := os.MkdirTemp("", "sluice-"+name+"-")
	if err != nil {
		panic(err)
	}
	remove = func() { _ = os.RemoveAll(dir) }
	binary = filepath.Join(dir, name)
	if out, err := exec.Command("go", "-C", "../../../examples", "build", "-o", binary, "./"+name).CombinedOutput(); err != nil {
		remove()
		panic(fmt.Sprintf("building the example: %v\n%s", err, out))
	}
	return binary, remove
}
