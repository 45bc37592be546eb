package auth

import (
	"context"
	"fmt"
	"net"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/serve/hba"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// RefusalError ends a login. Cause is only for the log, because it may reveal which roles exist.
type RefusalError struct {
	told  *protocol.Error
	Cause string
}

func (r RefusalError) Error() string { return r.told.Error() }
func (r RefusalError) Unwrap() error { return r.told }

func (g *Gatekeeper) trusting() bool { return g.Method == config.Trust }

// Rule returns the host rule that a client is to be authenticated by, or an error if the rules reject the client.
// database is empty for physical replication.
func (g *Gatekeeper) Rule(ctx context.Context, conn *wire.Conn, role, database string) (hba.Rule, error) {
	if g.rules == nil {
		return hba.Rule{Method: hba.Method(g.Method)}, nil
	}
	client, from, encryption := hba.Client{Role: role, Database: database}, "[local]", "no encryption"
	if address, is := conn.RemoteAddr().(*net.TCPAddr); is {
		client.Address, from = address.AddrPort().Addr(), address.IP.String()
	}
	_, client.TLS = conn.TLS()
	if client.TLS {
		encryption = "SSL encryption"
	}
	who := fmt.Sprintf("connection from host %q, user %q, database %q, %s", from, role, database, encryption)
	if database == "" {
		who = fmt.Sprintf("replication connection from host %q, user %q, %s", from, role, encryption)
	}
	rule, found, err := g.rules.Match(ctx, client)
	switch {
	case err != nil:
		told := protocol.Fatalf(protocol.InternalError, "the relay cannot apply its auth.hba_file")
		return rule, RefusalError{told, err.Error()}
	case !found:
		return rule, protocol.Fatalf(protocol.InvalidAuthorization, "no entry in the relay's auth.hba_file for %s", who)
	case rule.Method == hba.Reject:
		told := protocol.Fatalf(protocol.InvalidAuthorization, "the relay's auth.hba_file rejects %s", who)
		return rule, RefusalError{told, "it matches " + rule.Where}
	}
	return rule, nil
}

// Authenticate checks a client as the rule demands, but does not send AuthenticationOk. The upstream must still admit
// the client, through Confirm or through a connection from the identity's dialer.
func (g *Gatekeeper) Authenticate(conn *wire.Conn, rule hba.Rule, role string) (Identity, error) {
	if err := checkCertificate(conn, rule, role); err != nil {
		return Identity{}, err
	}
	switch rule.Method {
	case hba.SCRAM:
		clientKey, err := g.exchange(conn, role)
		if err != nil {
			return Identity{}, err
		}
		return g.byKey(role, clientKey), nil
	case hba.Peer:
		if peer, err := conn.Peer(); err != nil || peer.Name != role {
			return Identity{}, RefusalError{
				protocol.Fatalf(protocol.InvalidAuthorization, "peer authentication failed for user %q", role),
				fmt.Sprintf("the system's user is %s", peer),
			}
		}
	case hba.Cert, hba.Trust:
	case hba.Reject:
		panic("Rule let a rejected client through")
	}
	return g.vouchedFor(role), nil
}

// checkCertificate applies the rule's clientcert option. The TLS handshake has already verified any certificate that
// the client sent.
func checkCertificate(conn *wire.Conn, rule hba.Rule, role string) error {
	if rule.ClientCert == "" {
		return nil
	}
	state, _ := conn.TLS()
	if len(state.VerifiedChains) == 0 {
		return protocol.Fatalf(protocol.InvalidAuthorization, "connection requires a valid client certificate")
	}
	subject := state.PeerCertificates[0].Subject
	name := subject.CommonName
	if rule.ByDN {
		name = subject.String()
	}
	if rule.ClientCert == hba.VerifyFull && name != role {
		return RefusalError{
			protocol.Fatalf(protocol.InvalidAuthorization, "certificate authentication failed for user %q", role),
			fmt.Sprintf("the certificate is for %q", name),
		}
	}
	return nil
}
