package wire

import (
	"cmp"
	"fmt"
	"net"
	"syscall"
)

// Peer is the user and the process at the other end of a Unix socket, as the kernel knows them.
type Peer struct {
	Name string
	PID  int32
}

func (p Peer) String() string { return fmt.Sprintf("%s (pid %d)", p.Name, p.PID) }

// Peer returns the process at the other end of the connection. It fails unless that is a Unix socket.
func (c *Conn) Peer() (Peer, error) { return PeerOf(c.raw) }

// PeerOf is Conn.Peer for a socket that is not wrapped in a Conn.
func PeerOf(conn net.Conn) (Peer, error) {
	unix, is := conn.(*net.UnixConn)
	if !is {
		return Peer{}, fmt.Errorf("a %T has no peer", conn)
	}
	raw, err := unix.SyscallConn()
	if err != nil {
		return Peer{}, err
	}
	var peer *syscall.Ucred
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	if err = cmp.Or(controlErr, err); err != nil {
		return Peer{}, err
	}
	return Peer{Name: UserName(int(peer.Uid)), PID: peer.Pid}, nil
}
