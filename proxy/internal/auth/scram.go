package auth

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/xdg-go/scram"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

const (
	mechanism = "SCRAM-SHA-256"
	// iterations and saltLen are PostgreSQL's defaults.
	iterations = 4096
	saltLen    = 16
)

// verifier admits one role by SCRAM-SHA-256.
type verifier struct {
	role        string
	credentials scram.StoredCredentials
	saltKey     string
}

func newVerifier(role, password string) (*verifier, error) {
	client, err := scram.SHA256.NewClient("", password, "")
	if err != nil {
		// PostgreSQL takes a password that SASLprep rejects as it is.
		if client, err = scram.SHA256.NewClientUnprepped("", password, ""); err != nil {
			return nil, err
		}
	}
	v := &verifier{role: role, saltKey: rand.Text()}
	v.credentials, err = client.GetStoredCredentialsWithError(v.keyFactors(role))
	return v, err
}

// keyFactors gives every name a steady salt, so that the exchange does not tell which role is the real one.
func (v *verifier) keyFactors(role string) scram.KeyFactors {
	mac := hmac.New(sha256.New, []byte(v.saltKey))
	mac.Write([]byte(role))
	return scram.KeyFactors{Salt: string(mac.Sum(nil)[:saltLen]), Iters: iterations}
}

// exchange returns nil if the client proves that it knows the role's password.
func (v *verifier) exchange(conn *wire.Conn, role string) error {
	credentials := v.credentials
	if role != v.role {
		credentials = scram.StoredCredentials{KeyFactors: v.keyFactors(role)} // No proof matches an empty key.
	}
	server, err := scram.SHA256.NewServer(func(string) (scram.StoredCredentials, error) { return credentials, nil })
	if err != nil {
		return err
	}
	conversation := server.NewConversation()

	body, err := challenge(conn, &pgproto3.AuthenticationSASL{AuthMechanisms: []string{mechanism}})
	if err != nil {
		return err
	}
	var first pgproto3.SASLInitialResponse
	if first.Decode(body) != nil || first.AuthMechanism != mechanism {
		return protocol.Fatalf(protocol.ProtocolViolation, "client selected an invalid SASL authentication mechanism")
	}
	// The library's errors quote the message, which may be a password sent by mistake.
	serverFirst, err := conversation.Step(string(first.Data))
	if err != nil {
		return protocol.Fatalf(protocol.ProtocolViolation, "malformed SCRAM message")
	}
	if body, err = challenge(conn, &pgproto3.AuthenticationSASLContinue{Data: []byte(serverFirst)}); err != nil {
		return err
	}
	serverFinal, err := conversation.Step(string(body))
	if err != nil || !conversation.Valid() || role != v.role {
		return protocol.Fatalf(protocol.InvalidPassword, "password authentication failed for user %q", role)
	}
	return conn.Send(&pgproto3.AuthenticationSASLFinal{Data: []byte(serverFinal)})
}

func challenge(conn *wire.Conn, request pgproto3.Message) (response []byte, err error) {
	if err := conn.Send(request); err != nil {
		return nil, err
	}
	m, err := conn.Next()
	if err == nil && m.Type != protocol.MsgPassword {
		err = protocol.Fatalf(protocol.ProtocolViolation, "expected SASL response, got message type %d", m.Type)
	}
	return m.Body, err
}
