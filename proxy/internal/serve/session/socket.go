package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
)

// ListenUnix makes the socket that libpq looks for in a directory. As with PostgreSQL's,
// any user who can enter the directory can connect.
func ListenUnix(ctx context.Context, dir string, port int) (net.Listener, error) {
	path := filepath.Join(dir, fmt.Sprint(".s.PGSQL.", port))
	if len(path) >= len(syscall.RawSockaddrUnix{}.Path) {
		return nil, fmt.Errorf("the path %q is too long for a socket", path)
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		other, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err == nil {
			_ = other.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) { // A crash left the socket file behind.
			_ = os.Remove(path) // If this fails, Listen reports the problem.
		}
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o777); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// clientAddress returns a client's address and port, or "[local]" for a Unix socket, as PostgreSQL does.
func clientAddress(socket net.Conn) string {
	if _, local := socket.(*net.UnixConn); local {
		return "[local]"
	}
	return socket.RemoteAddr().String()
}

// hostOf returns a client's address without its port.
func hostOf(address string) string {
	if host, _, err := net.SplitHostPort(address); err == nil {
		return host
	}
	return address
}
