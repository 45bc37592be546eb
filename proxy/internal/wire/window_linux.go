package wire

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// NarrowIfNear keeps the kernel from growing the connection's receive buffer past size, unless the round trip to the
// peer is so long that a small buffer would slow the stream. Failures are ignored: the connection works either way.
func (c *Conn) NarrowIfNear(size int) {
	const near = 500 * time.Microsecond
	tcp, is := c.raw.(*net.TCPConn)
	if !is {
		return
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil && time.Duration(info.Min_rtt)*time.Microsecond < near {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, size)
		}
	})
}

// LimitUnsent has writes wait while the kernel holds that many bytes that it has not sent. Bytes in flight do not
// count, so a distant peer loses no speed. Only one goroutine may call it. Failures are ignored.
func (c *Conn) LimitUnsent(size int) {
	tcp, is := c.raw.(*net.TCPConn)
	if !is || size == c.unsentLimit {
		return
	}
	c.unsentLimit = size
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, size) })
	}
}
