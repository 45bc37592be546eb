package session

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// tlsHandshake is the first byte of a client that begins with TLS. No start-up packet is long enough to begin so.
const tlsHandshake = 0x16

// handshakeError is a failed TLS handshake, after which no error message can be sent to the client.
type handshakeError struct{ error }

// readStartup negotiates encryption, and returns the packet that follows. server is nil if the relay offers no TLS.
func readStartup(ctx context.Context, conn *wire.Conn, server *certs.Server) (protocol.StartupPacket, error) {
	if _, local := conn.RemoteAddr().(*net.UnixAddr); local {
		server = nil
	}
	first, err := conn.Peek()
	if err == nil && first == tlsHandshake {
		err = acceptDirectTLS(ctx, conn, server)
	}
	for asked := map[protocol.StartupPacket]bool{}; err == nil; {
		var packet protocol.StartupPacket
		packet, err = conn.NextStartup()
		switch packet.(type) {
		case protocol.SSLRequest, protocol.GSSENCRequest:
		default:
			return packet, err
		}
		if _, secure := conn.TLS(); secure || asked[packet] {
			return nil, protocol.Fatalf(protocol.ProtocolViolation, "encryption is already settled")
		}
		asked[packet] = true
		if _, wantsTLS := packet.(protocol.SSLRequest); wantsTLS && server != nil {
			err = acceptTLS(ctx, conn, server)
		} else {
			err = conn.Write([]byte{'N'})
		}
	}
	return nil, err
}

func acceptTLS(ctx context.Context, conn *wire.Conn, server *certs.Server) error {
	unencrypted := conn.Drain()
	if len(unencrypted) > 0 {
		return protocol.Fatalf(protocol.ProtocolViolation, "received unencrypted data after SSL request")
	}
	if err := conn.Write([]byte{'S'}); err != nil {
		return err
	}
	return handshake(ctx, conn, server)
}

func acceptDirectTLS(ctx context.Context, conn *wire.Conn, server *certs.Server) error {
	if server == nil {
		return handshakeError{errors.New("the client began with TLS, which the relay does not offer here")}
	}
	if err := handshake(ctx, conn, server); err != nil {
		return err
	}
	if state, _ := conn.TLS(); state.NegotiatedProtocol != certs.ALPN {
		return handshakeError{fmt.Errorf("the client began with TLS, and did not ask for the protocol %q", certs.ALPN)}
	}
	return nil
}

func handshake(ctx context.Context, conn *wire.Conn, server *certs.Server) error {
	err := conn.StartTLS(ctx, server.Config)
	switch {
	case err == nil || wire.Gone(err):
		return err
	case ctx.Err() != nil:
		return handshakeError{context.Cause(ctx)}
	}
	return handshakeError{err}
}
