//go:build !unix

package sqlpool

import "net"

func peeker(net.Conn) func() bool { return func() bool { return false } }
