//go:build !unix

package testserver

import (
	"errors"
	"os/exec"
)

func isolate(*exec.Cmd, bool) error { return errors.New("servers run only on Unix") }
