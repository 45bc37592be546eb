package upstream

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/xdg-go/scram"

	"github.com/walrelay/walrelay/protocol"
)

// Keys log in by SCRAM without the password, for as long as the server has the verifier that they go with.
type Keys struct{ Client, Server []byte }

const maxLoginMessage = 64 << 10

// useIn has a connection log in by the keys. Neither pgconn nor the SCRAM library takes
// any, so the exchange runs beneath pgconn, which then sees a server that asks for nothing.
func (k Keys) useIn(config *pgconn.Config) {
	binding, methods := config.ChannelBinding, strings.Split(config.RequireAuth, ",")
	allows := func(method string) bool {
		return methods[0] == "" || slices.Contains(methods, method) || methods[0][0] == '!' && !slices.Contains(methods, "!"+method)
	}
	if !allows("scram-sha-256") {
		return
	}
	config.ChannelBinding, config.RequireAuth = "disable", ""
	config.AfterNetConnect = func(_ context.Context, _ *pgconn.Config, socket net.Conn) (net.Conn, error) {
		return &keyedLogin{Conn: socket, keys: k, binding: binding, optional: binding != "require" && allows("none")}, nil
	}
}

// keyedLogin is a socket that logs in when it is first read.
type keyedLogin struct {
	net.Conn
	keys Keys
	// binding is the value of channel_binding. optional says that the server need not prove itself.
	binding  string
	optional bool
	// rest is what the server sent after the exchange. It is nil until then.
	rest *bytes.Buffer
}

func (l *keyedLogin) Read(p []byte) (int, error) {
	if l.rest == nil {
		in := protocol.NewReader(l.Conn, 0, maxLoginMessage)
		if err := l.logIn(in); err != nil && !errors.Is(err, errRefused) {
			return 0, err
		}
		l.rest = bytes.NewBuffer(in.Drain())
	}
	if l.rest.Len() > 0 {
		return l.rest.Read(p)
	}
	return l.Conn.Read(p)
}

var (
	// errRefused says that the next message is the server's error.
	errRefused  = errors.New("the server refused the login")
	errUnproven = errors.New("the server did not prove that it has the role's SCRAM verifier")
)

func (l *keyedLogin) logIn(in *protocol.Reader) error {
	var offer pgproto3.AuthenticationSASL
	if err := expect(in, &offer); err != nil {
		if errors.Is(err, errUnproven) && l.optional {
			return nil
		}
		return err
	}
	mechanism, header, data, err := l.chooseBinding(offer.AuthMechanisms)
	if err != nil {
		return err
	}
	nonce := "r=" + rand.Text()
	var serverFirst pgproto3.AuthenticationSASLContinue
	if err := l.ask(in, &pgproto3.SASLInitialResponse{AuthMechanism: mechanism, Data: []byte(header + "n=," + nonce)}, &serverFirst); err != nil {
		return err
	}
	nonces, _, _ := strings.Cut(string(serverFirst.Data), ",")
	if !strings.HasPrefix(nonces, nonce) {
		return errUnproven
	}
	final := "c=" + base64.StdEncoding.EncodeToString(append([]byte(header), data...)) + "," + nonces
	signed := "n=," + nonce + "," + string(serverFirst.Data) + "," + final
	storedKey := sha256.Sum256(l.keys.Client)
	proof := sign(storedKey[:], signed)
	subtle.XORBytes(proof, proof, l.keys.Client)
	var serverFinal pgproto3.AuthenticationSASLFinal
	if err := l.ask(in, &pgproto3.SASLResponse{Data: []byte(final + ",p=" + base64.StdEncoding.EncodeToString(proof))}, &serverFinal); err != nil {
		return err
	}
	if !hmac.Equal(serverFinal.Data, []byte("v="+base64.StdEncoding.EncodeToString(sign(l.keys.Server, signed)))) {
		return errUnproven
	}
	return nil
}

// chooseBinding returns the mechanism, its GS2 header, and the channel's binding data if it uses any.
func (l *keyedLogin) chooseBinding(offered []string) (mechanism, header string, data []byte, err error) {
	const plain, bound = "SCRAM-SHA-256", "SCRAM-SHA-256-PLUS"
	header = "n,,"
	if secure, is := l.Conn.(*tls.Conn); is && l.binding != "disable" {
		if binding, err := scram.NewTLSServerEndpointBinding(new(secure.ConnectionState())); err == nil {
			if header = "y,,"; slices.Contains(offered, bound) {
				return bound, "p=tls-server-end-point,,", binding.Data, nil
			}
		}
	}
	if l.binding == "require" {
		return "", "", nil, errors.New("channel binding is required, and the server does not offer it")
	}
	return plain, header, nil, nil
}

func (l *keyedLogin) ask(in *protocol.Reader, request, reply pgproto3.Message) error {
	if _, err := l.Write(protocol.Append(nil, request)); err != nil {
		return err
	}
	return expect(in, reply)
}

// expect leaves any other message unread.
func expect(in *protocol.Reader, reply pgproto3.Message) error {
	m, err := in.Next()
	switch {
	case err != nil:
		return err
	case m.Type == protocol.MsgErrorResponse:
		err = errRefused
	case m.Type != 'R' || reply.Decode(m.Body) != nil:
		err = errUnproven
	default:
		return nil
	}
	in.Unread()
	return err
}

func sign(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}
