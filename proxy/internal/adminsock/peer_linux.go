package adminsock

import (
	"cmp"
	"fmt"
	"net"
	"os/user"
	"syscall"
)

// Peer names the user and the process at the other end of a connection, as the kernel knows them.
func Peer(conn net.Conn) (name string, err error) {
	unix, is := conn.(*net.UnixConn)
	if !is {
		return "", fmt.Errorf("a %T has no peer", conn)
	}
	raw, err := unix.SyscallConn()
	if err != nil {
		return "", err
	}
	var peer *syscall.Ucred
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	if err = cmp.Or(controlErr, err); err != nil {
		return "", err
	}
	name = fmt.Sprint("uid ", peer.Uid)
	if known, err := user.LookupId(fmt.Sprint(peer.Uid)); err == nil {
		name = known.Username
	}
	return fmt.Sprintf("%s (pid %d)", name, peer.Pid), nil
}
