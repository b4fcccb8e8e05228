//go:build unix

package sqlpool

import (
	"errors"
	"net"
	"syscall"
)

// peeker returns a function that reports whether a read of c would return at
// once. It takes no bytes, and says false if c is not a socket.
func peeker(c net.Conn) func() bool {
	var raw syscall.RawConn
	if socket, ok := c.(syscall.Conn); ok {
		raw, _ = socket.SyscallConn() // nil on failure
	}
	if raw == nil {
		return func() bool { return false }
	}
	var (
		buf      [1]byte
		readable bool
	)
	peek := func(fd uintptr) {
		_, _, err := syscall.Recvfrom(int(fd), buf[:], syscall.MSG_PEEK) // Go's sockets never block
		readable = !errors.Is(err, syscall.EAGAIN)
	}
	// Unlike Read, Control does not wait for a read that the driver has pending.
	return func() bool { return raw.Control(peek) != nil || readable }
}
