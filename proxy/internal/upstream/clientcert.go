package upstream

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
)

// ClientCertificates returns the chain, if any, that the dialer shows to a server that asks for one. It uses no network.
//
// The path can come from the connection string, the environment, a service file or a default, and
// pgconn does not tell it. So pgconn is made to shake hands with a server in memory.
func (d *Dialer) ClientCertificates(ctx context.Context) ([]*x509.Certificate, error) {
	config := d.config()
	all := attempts(config)
	i := slices.IndexFunc(all, func(attempt *pgconn.FallbackConfig) bool { return attempt.TLSConfig != nil })
	if i < 0 {
		return nil, nil
	}
	certificate, err := throwawayCertificate()
	if err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	config.Host, config.TLSConfig, config.Fallbacks, config.SSLNegotiation = all[i].Host, all[i].TLSConfig, nil, "direct"
	config.TLSConfig.InsecureSkipVerify, config.TLSConfig.VerifyPeerCertificate = true, nil
	config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{"127.0.0.1"}, nil }
	config.DialFunc = func(context.Context, string, string) (net.Conn, error) { return near, nil }

	server := tls.Server(far, &tls.Config{Certificates: []tls.Certificate{certificate}, ClientAuth: tls.RequestClientCert, SessionTicketsDisabled: true})
	shaken := make(chan error, 1)
	go func() {
		defer func() { _ = far.Close() }()
		shaken <- server.HandshakeContext(ctx)
	}()
	_, err = pgconn.ConnectConfig(ctx, config) // It always fails, since the server hangs up.
	if _ = near.Close(); <-shaken != nil {
		return nil, err
	}
	return server.ConnectionState().PeerCertificates, nil
}

func throwawayCertificate() (tls.Certificate, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return tls.Certificate{}, err
	}
	encoded, err := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), public, private)
	return tls.Certificate{Certificate: [][]byte{encoded}, PrivateKey: private}, err
}
