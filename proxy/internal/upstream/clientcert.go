package upstream

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"os"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
)

// clientCertFile returns the path of the client certificate, or "" if there is none. The default certificate counts
// only if the default key exists too.
func (k keywords) clientCertFile() string {
	if path, found := k.lookup("sslcert", "PGSSLCERT"); found {
		return path
	}
	path := inHome(".postgresql/postgresql.crt")
	for _, needed := range []string{path, inHome(".postgresql/postgresql.key")} {
		if _, err := os.Stat(needed); err != nil {
			return ""
		}
	}
	return path
}

// ClientCertificates returns the chain, if any, that the dialer shows to a server that asks for one. It reads the
// files as they are now, as each new connection does, and uses no network.
func (d *Dialer) ClientCertificates(context.Context) ([]*x509.Certificate, error) {
	source, config := d.source.Load(), d.config()
	usesTLS := slices.ContainsFunc(attempts(config), func(a *pgconn.FallbackConfig) bool { return a.TLSConfig != nil })
	if !usesTLS || config.SSLCertMode == "disable" || source.clientCertFile == "" {
		return nil, nil
	}
	// Parsing loads the key, and so finds out whether it still goes with the certificate.
	if _, err := pgconn.ParseConfig(source.conninfo); err != nil {
		return nil, withoutSecrets(err)
	}
	content, err := os.ReadFile(source.clientCertFile)
	if err != nil {
		return nil, err
	}
	var chain []*x509.Certificate
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" { // The file may hold the key too.
			continue
		}
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, err
		}
		chain = append(chain, certificate)
	}
	return chain, nil
}
