package adminsock

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheSocketIsPrivateAndNamesItsPeerAtAnyDepth(t *testing.T) {
	short, err := os.MkdirTemp("", "admin") // A path from t.TempDir has the test's long name in it.
	must(t, err)
	defer func() { must(t, os.RemoveAll(short)) }()
	for _, dir := range []string{short, filepath.Join(short, strings.Repeat("d", 2*maxPathLen))} {
		must(t, os.MkdirAll(dir, 0o700))
		listener, err := Listen(dir)
		must(t, err)
		info, err := os.Stat(filepath.Join(dir, fileName))
		must(t, err)
		if info.Mode() != fs.ModeSocket|0o600 {
			t.Errorf("the socket has the mode %v", info.Mode())
		}
		client, err := Dial(t.Context(), dir)
		must(t, err)
		server, err := listener.Accept()
		must(t, err)
		if peer, err := Peer(server); err != nil || !strings.HasSuffix(peer, fmt.Sprintf(" (pid %d)", os.Getpid())) {
			t.Errorf("the peer is %q, %v", peer, err)
		}
		must(t, errors.Join(client.Close(), server.Close(), listener.Close()))
	}
}

func TestASocketThatACrashLeftIsReplaced(t *testing.T) {
	dir := t.TempDir()
	crashed, err := Listen(dir)
	must(t, err)
	must(t, crashed.Close())
	if _, err := Dial(t.Context(), dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("dialling a dead socket: %v", err)
	}

	listener, err := Listen(dir)
	must(t, err)
	client, err := Dial(t.Context(), dir)
	must(t, err)
	must(t, errors.Join(client.Close(), listener.Close(), Remove(dir), Remove(dir)))
	if _, err := Dial(t.Context(), dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("dialling a removed socket: %v", err)
	}
}
