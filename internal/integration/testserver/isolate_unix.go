//go:build unix

package testserver

import (
	"os"
	"os/exec"
	"syscall"
)

// isolate gives cmd a process group of its own, so that a signal to the test's
// group leaves it alive to clean up. With notAsRoot, root hands cmd and its
// directory to the user nobody.
func isolate(cmd *exec.Cmd, notAsRoot bool) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if !notAsRoot || os.Geteuid() != 0 {
		return nil
	}
	const nobody = 65534
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	return os.Chown(cmd.Dir, nobody, nobody)
}
