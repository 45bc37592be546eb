package auth

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"encoding/base64"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/xdg-go/scram"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

const (
	mechanism      = "SCRAM-SHA-256"
	boundMechanism = "SCRAM-SHA-256-PLUS"
)

var errMalformed error = protocol.Fatalf(protocol.ProtocolViolation, "malformed SCRAM message")

// exchange runs a SCRAM exchange, and returns the ClientKey if the client proves that it knows the role's password.
// To the client, an unknown role looks the same as a wrong password.
func (g *Gatekeeper) exchange(conn *wire.Conn, role string) (clientKey []byte, err error) {
	credentials, cause := g.decoy(role), "the relay knows no password of the role"
	a, known := g.accounts[role]
	if known {
		credentials, cause = a.StoredCredentials, "the password does not match"
	}
	server, err := scram.SHA256.NewServer(func(string) (scram.StoredCredentials, error) { return credentials, nil })
	if err != nil {
		return nil, err
	}
	binding := g.channelBinding(conn)
	clientFirst, err := begin(conn, binding.IsSupported())
	if err != nil {
		return nil, err
	}
	conversation := server.NewConversationWithChannelBinding(binding)
	// The library's errors quote the message, which may be a password sent by mistake.
	serverFirst, err := conversation.Step(clientFirst)
	if serverFirst == scram.ErrServerDoesSupportChannelBinding {
		return nil, protocol.Fatalf(protocol.InvalidAuthorization, "SCRAM channel binding negotiation error").
			WithDetail("The client could bind the channel, and was led to think that the relay cannot.")
	} else if err != nil {
		return nil, errMalformed
	}
	clientFinal, err := challenge(conn, &pgproto3.AuthenticationSASLContinue{Data: []byte(serverFirst)})
	if err != nil {
		return nil, err
	}
	serverFinal, err := conversation.Step(string(clientFinal))
	if serverFinal == scram.ErrChannelBindingsDontMatch {
		return nil, protocol.Fatalf(protocol.InvalidAuthorization, "SCRAM channel binding check failed")
	} else if err != nil || !conversation.Valid() || !known {
		told := protocol.Fatalf(protocol.InvalidPassword, "password authentication failed for user %q", role)
		return nil, RefusalError{told, cause}
	}
	clientKey = recoverKey(credentials.StoredKey, clientFirst, serverFirst, string(clientFinal))
	return clientKey, conn.Send(&pgproto3.AuthenticationSASLFinal{Data: []byte(serverFinal)})
}

// channelBinding returns the connection's tls-server-end-point binding. It returns the zero value without TLS, and
// for a certificate whose signature names no hash.
func (g *Gatekeeper) channelBinding(conn *wire.Conn) (binding scram.ChannelBinding) {
	if _, secure := conn.TLS(); secure {
		binding, _ = scram.NewTLSServerEndpointBinding(&tls.ConnectionState{PeerCertificates: g.TLS.Chain})
	}
	return binding
}

// begin offers the mechanisms, and returns the client's first message.
func begin(conn *wire.Conn, canBind bool) (string, error) {
	offered := []string{mechanism}
	if canBind {
		offered = []string{boundMechanism, mechanism}
	}
	body, err := challenge(conn, &pgproto3.AuthenticationSASL{AuthMechanisms: offered})
	if err != nil {
		return "", err
	}
	var first pgproto3.SASLInitialResponse
	if first.Decode(body) != nil || !slices.Contains(offered, first.AuthMechanism) {
		return "", protocol.Fatalf(protocol.ProtocolViolation, "client selected an invalid SASL authentication mechanism")
	}
	if bytes.HasPrefix(first.Data, []byte("p=")) != (first.AuthMechanism == boundMechanism) {
		return "", errMalformed
	}
	return string(first.Data), nil
}

// recoverKey computes the ClientKey from the proof of a successful exchange (RFC 5802, section 3).
func recoverKey(storedKey []byte, clientFirst, serverFirst, clientFinal string) []byte {
	proofAt := strings.LastIndex(clientFinal, ",p=")
	key, _ := base64.StdEncoding.DecodeString(clientFinal[proofAt+len(",p="):])
	signature := hmac.New(sha256.New, storedKey)
	signature.Write([]byte(strings.SplitN(clientFirst, ",", 3)[2] + "," + serverFirst + "," + clientFinal[:proofAt]))
	subtle.XORBytes(key, key, signature.Sum(nil))
	return key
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
