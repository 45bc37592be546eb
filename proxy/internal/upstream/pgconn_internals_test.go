package upstream

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/xdg-go/scram"

	"github.com/walrelay/walrelay/protocol"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// isolate keeps the test from seeing libpq's variables and default files, and returns its home directory.
func isolate(t *testing.T) (home string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "PG") {
			t.Setenv(name, "") // This restores the variable after the test.
			must(t, os.Unsetenv(name))
		}
	}
	home = t.TempDir()
	t.Setenv("HOME", home)
	return home
}

func newDialer(t *testing.T, format string, args ...any) *Dialer {
	t.Helper()
	dialer, err := NewDialer(fmt.Sprintf(format, args...), "walrelay")
	must(t, err)
	return dialer
}

// writeCertificate writes a self-signed certificate and its key into one file.
func writeCertificate(t *testing.T, path, name string) string {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, slices.Concat(
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})), 0o600))
	return path
}

// listen serves each connection to a port on the loopback address, and then closes it.
func listen(t *testing.T, serve func(net.Conn)) (port int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for socket, err := listener.Accept(); err == nil; socket, err = listener.Accept() {
			go func() {
				defer func() { _ = socket.Close() }()
				serve(socket)
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

// admit ends a login, and then rejects every query as a physical replication connection rejects SQL. The extra
// messages follow the first ReadyForQuery in the same write.
func admit(backend *pgproto3.Backend, parameters map[string]string, extra ...pgproto3.BackendMessage) {
	backend.Send(&pgproto3.AuthenticationOk{})
	for name, value := range parameters {
		backend.Send(&pgproto3.ParameterStatus{Name: name, Value: value})
	}
	backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
	for _, message := range extra {
		backend.Send(message)
	}
	for backend.Flush() == nil {
		if _, err := backend.Receive(); err != nil {
			return
		}
		backend.Send(&pgproto3.ErrorResponse{Severity: "ERROR", Code: "0A000", Message: "no SQL"})
		backend.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
	}
}

// trustingServer admits anybody, and reports the parameters.
func trustingServer(t *testing.T, parameters map[string]string, extra ...pgproto3.BackendMessage) (port int) {
	return listen(t, func(socket net.Conn) {
		backend := pgproto3.NewBackend(socket, socket)
		if _, err := backend.ReceiveStartupMessage(); err == nil {
			admit(backend, parameters, extra...)
		}
	})
}

// certificateServer takes direct TLS, and reports the name in the client's certificate as the parameter "client".
func certificateServer(t *testing.T) (port int) {
	path := writeCertificate(t, filepath.Join(t.TempDir(), "server.pem"), "server")
	pair, err := tls.LoadX509KeyPair(path, path)
	must(t, err)
	return listen(t, func(socket net.Conn) {
		secure := tls.Server(socket, &tls.Config{
			Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequestClientCert,
			NextProtos: []string{"postgresql"},
		})
		backend := pgproto3.NewBackend(secure, secure)
		if _, err := backend.ReceiveStartupMessage(); err == nil {
			admit(backend, map[string]string{"client": leafName(secure.ConnectionState().PeerCertificates)})
		}
	})
}

func leafName(chain []*x509.Certificate) string {
	if len(chain) == 0 {
		return ""
	}
	return chain[0].Subject.CommonName
}

func TestAParseFailureIsItsReasonAlone(t *testing.T) {
	isolate(t)
	_, err := pgconn.ParseConfig("host=db password=hunter2 port=x")
	if got := withoutSecrets(err).Error(); got != "invalid port" {
		t.Errorf("got %q", got)
	}
}

func TestAFailedConnectionIsDescribedByItsLastAttempt(t *testing.T) {
	isolate(t)
	// The server hangs up on a request for TLS, and admits anybody without it. That does not satisfy require_auth.
	port := listen(t, func(socket net.Conn) {
		backend := pgproto3.NewBackend(socket, socket)
		first, _ := backend.ReceiveStartupMessage()
		if _, plain := first.(*pgproto3.StartupMessage); plain {
			admit(backend, nil)
		}
	})
	for sslmode, want := range map[string]struct {
		code protocol.SQLState
		tls  bool
	}{"prefer": {protocol.UnableToConnect, false}, "allow": {protocol.ConnectionFailure, true}} {
		dialer := newDialer(t, "host=127.0.0.1 port=%d require_auth=md5 sslmode=%s", port, sslmode)
		_, err := dialer.Dial(t.Context(), ForControl)
		text, prefix := fmt.Sprint(err), fmt.Sprintf("could not connect to the upstream: 127.0.0.1:%d ", port)
		if protocol.CodeOf(err) != want.code || !strings.HasPrefix(text, prefix) || strings.Contains(text, "\n") ||
			strings.Contains(text, "tls error") != want.tls {
			t.Errorf("sslmode=%s: got %s %q", sslmode, protocol.CodeOf(err), text)
		}
	}
}

func TestOnlyVerifyCAIsDoneInACallback(t *testing.T) {
	root := " sslrootcert=" + writeCertificate(t, filepath.Join(isolate(t), "root.pem"), "root")
	for sslmode, want := range map[string]bool{
		"disable": false, "prefer" + root: false, "require": false, "verify-full" + root: false,
		"require" + root: true, "verify-ca" + root: true,
	} {
		config := newDialer(t, "host=db sslmode=%s", sslmode).config()
		if got := slices.ContainsFunc(attempts(config), verifiesChainOnly); got != want {
			t.Errorf("sslmode=%s: got %t", sslmode, got)
		}
	}
}

func TestEachHostKeepsTheClientCertificate(t *testing.T) {
	path := writeCertificate(t, filepath.Join(isolate(t), "client.pem"), "relay")
	ports := []int{certificateServer(t), certificateServer(t)}
	dialer := newDialer(t, "host=127.0.0.1,127.0.0.1 port=%d,%d sslnegotiation=direct sslcert=%s sslkey=%[3]s",
		ports[0], ports[1], path)
	for i, host := range dialer.Hosts() {
		conn, err := host.Dial(t.Context(), ForControl)
		must(t, err)
		if port := conn.RemoteAddr().(*net.TCPAddr).Port; port != ports[i] || conn.Parameters()["client"] != "relay" {
			t.Errorf("host %d: port %d saw the certificate %q", i, port, conn.Parameters()["client"])
		}
		conn.Close()
	}
}

// scramServer admits a client that logs in by the keys.
func scramServer(t *testing.T, keys Keys) (port int) {
	stored := sha256.Sum256(keys.Client)
	verifier, err := scram.SHA256.NewServer(func(string) (scram.StoredCredentials, error) {
		factors := scram.KeyFactors{Salt: "salt", Iters: 4096}
		return scram.StoredCredentials{KeyFactors: factors, StoredKey: stored[:], ServerKey: keys.Server}, nil
	})
	must(t, err)
	return listen(t, func(socket net.Conn) {
		backend, exchange := pgproto3.NewBackend(socket, socket), verifier.NewConversation()
		// ask sends a request, and returns the server's answer to the client's response.
		ask := func(request pgproto3.BackendMessage, kind uint32) (answer string) {
			backend.Send(request)
			_, _ = backend.Flush(), backend.SetAuthType(kind)
			response, _ := backend.Receive()
			switch response := response.(type) {
			case *pgproto3.SASLInitialResponse:
				answer, _ = exchange.Step(string(response.Data))
			case *pgproto3.SASLResponse:
				answer, _ = exchange.Step(string(response.Data))
			}
			return answer
		}
		_, _ = backend.ReceiveStartupMessage()
		first := ask(&pgproto3.AuthenticationSASL{AuthMechanisms: []string{"SCRAM-SHA-256"}}, pgproto3.AuthTypeSASL)
		final := ask(&pgproto3.AuthenticationSASLContinue{Data: []byte(first)}, pgproto3.AuthTypeSASLContinue)
		if exchange.Valid() {
			backend.Send(&pgproto3.AuthenticationSASLFinal{Data: []byte(final)})
			admit(backend, nil)
		}
	})
}

func TestKeysLogInBeneathPgconn(t *testing.T) {
	isolate(t)
	const conninfo = "host=127.0.0.1 port=%d sslmode=disable require_auth=scram-sha-256"
	keys := Keys{Client: []byte(strings.Repeat("c", sha256.Size)), Server: []byte(strings.Repeat("s", sha256.Size))}
	conn, err := newDialer(t, conninfo, scramServer(t, keys)).AsProven("app", keys).Dial(t.Context(), ForLogin)
	must(t, err)
	defer conn.Close()
	if _, bare := conn.hijacked.Conn.(*net.TCPConn); !bare {
		t.Errorf("the socket is still a %T", conn.hijacked.Conn)
	}

	for name, port := range map[string]int{
		"another verifier": scramServer(t, Keys{Client: keys.Client, Server: keys.Client}),
		"no password":      trustingServer(t, nil),
	} {
		_, err := newDialer(t, conninfo, port).AsProven("app", keys).Dial(t.Context(), ForLogin)
		if !strings.Contains(fmt.Sprint(err), errUnproven.Error()) {
			t.Errorf("a server with %s: got %v", name, err)
		}
	}
}

func TestTheSocketIsTakenAlthoughPgconnsPingIsRejected(t *testing.T) {
	isolate(t)
	// The notice stays in pgconn's buffer, so SyncConn has to send its ping.
	port := trustingServer(t, nil, &pgproto3.NoticeResponse{Severity: "NOTICE", Message: "unread"})
	conn, err := newDialer(t, "host=127.0.0.1 port=%d sslmode=disable", port).Dial(t.Context(), ForControl)
	must(t, err)
	defer conn.Close()
	if _, err := conn.Query("SELECT"); protocol.CodeOf(err) != protocol.FeatureNotSupported || conn.warned {
		t.Errorf("got %v; the notice was left unread: %t", err, conn.warned)
	}
}
