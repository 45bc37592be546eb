// Package adminsock is where a running relay and its commands meet: a Unix socket in
// the data directory that speaks HTTP, and the paths and envelopes that both ends use.
//
// There is no login: whoever can open the socket, which is the relay's user or root, may do
// anything. The kernel says who that is, for the audit log.
package adminsock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/walrelay/walrelay/proxy/internal/wire"
)

const (
	fileName = "admin.sock"
	// maxPathLen is the longest path that fits into a Unix socket's address on every system.
	maxPathLen = 100
)

// Listen creates the admin socket, and replaces one that a crash left. The caller must hold the data directory's lock.
func Listen(dataDir string) (listener *net.UnixListener, err error) {
	if err := Remove(dataDir); err != nil {
		return nil, err
	}
	err = withAddress(dataDir, func(address string) (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: address})
		if err == nil {
			listener.SetUnlinkOnClose(false) // An address under /proc is valid only during this call.
			// The data directory's mode keeps other users out too, unless somebody loosens it.
			err = os.Chmod(address, 0o600)
		}
		return err
	})
	if err != nil && listener != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, err
}

// Remove deletes the socket, if there is one.
func Remove(dataDir string) error {
	if err := os.Remove(filepath.Join(dataDir, fileName)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Dial connects to the socket.
func Dial(ctx context.Context, dataDir string) (conn net.Conn, err error) {
	err = withAddress(dataDir, func(address string) (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
		return err
	})
	return conn, err
}

// withAddress calls use with the socket's address. If the path is too long for an address, it gives a short one under
// /proc/self/fd, which is valid only during the call.
func withAddress(dataDir string, use func(address string) error) error {
	path, err := filepath.Abs(filepath.Join(dataDir, fileName))
	if err != nil {
		return err
	}
	if len(path) <= maxPathLen {
		return use(path)
	}
	dir, err := os.Open(dataDir)
	if err != nil {
		return err
	}
	return errors.Join(use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), fileName)), dir.Close())
}

// Peer names the user at the other end of a connection, for the audit log.
func Peer(conn net.Conn) (string, error) {
	peer, err := wire.PeerOf(conn)
	return peer.String(), err
}
