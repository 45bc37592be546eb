package upstream

import (
	"bytes"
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

// Keys are a role's SCRAM ClientKey and ServerKey. They log in without the password, for as long as the server has
// the verifier that they belong to.
type Keys struct{ Client, Server []byte }

const maxLoginMessage = 64 << 10

// useIn makes the connections of config log in by the keys, unless require_auth forbids SCRAM. Neither pgconn nor the
// SCRAM library accepts keys in place of a password, so keyedLogin runs the exchange.
func (k Keys) useIn(config *pgconn.Config) {
	binding, methods := config.ChannelBinding, strings.Split(config.RequireAuth, ",")
	allows := func(method string) bool {
		negated := strings.HasPrefix(methods[0], "!")
		return methods[0] == "" || slices.Contains(methods, method) || negated && !slices.Contains(methods, "!"+method)
	}
	if allows("scram-sha-256") {
		logInBeneath(config, keyedLogin{keys: k, binding: binding, optional: binding != "require" && allows("none")})
	}
}

// keyedLogin is a socket that logs in when it is first read.
type keyedLogin struct {
	net.Conn
	keys Keys
	// binding is the value of channel_binding.
	binding string
	// optional says that a server which does not ask for SCRAM is acceptable.
	optional bool
	// rest is what the server sent after the exchange. It is nil until the exchange is over.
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

// logIn runs the client's side of SCRAM-SHA-256 (RFC 5802), and checks the server's signature.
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
	clientFirst := &pgproto3.SASLInitialResponse{AuthMechanism: mechanism, Data: []byte(header + "n=," + nonce)}
	if err := l.ask(in, clientFirst, &serverFirst); err != nil {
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
	clientFinal := &pgproto3.SASLResponse{Data: []byte(final + ",p=" + base64.StdEncoding.EncodeToString(proof))}
	if err := l.ask(in, clientFinal, &serverFinal); err != nil {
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
			header = "y,,"
			if slices.Contains(offered, bound) {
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

// expect reads the next message into reply. If it is of another kind, it is left unread for pgconn.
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
