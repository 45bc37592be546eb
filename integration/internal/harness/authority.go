package harness

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"math/big"
	"net"
	"os"
	"time"
)

// Certificate is a key pair in files that servers, clients and relays can all read.
type Certificate struct {
	*x509.Certificate
	File, KeyFile string

	w   *World
	key *ecdsa.PrivateKey
}

// Authority returns a new root certificate.
func (w *World) Authority() *Certificate {
	return w.certify(nil, &x509.Certificate{
		Subject: pkix.Name{CommonName: "authority " + rand.Text()}, NotAfter: time.Now().AddDate(10, 0, 0),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	})
}

// Issue returns a certificate for a name and for 127.0.0.1, good for a year.
func (c *Certificate) Issue(name string) *Certificate {
	return c.IssueUntil(name, time.Now().AddDate(1, 0, 0))
}

// IssueUntil is like Issue, but the certificate expires at end.
func (c *Certificate) IssueUntil(name string, end time.Time) *Certificate {
	return c.w.certify(c, &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotAfter: end, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames: []string{"127.0.0.1"}, // Before 15, libpq looks for an address only among these.
	})
}

// certify makes a key and a certificate from template. With a nil issuer, the certificate signs itself.
func (w *World) certify(issuer *Certificate, template *x509.Certificate) *Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	w.Must(err)
	if issuer == nil {
		issuer = &Certificate{Certificate: template, key: key}
	}
	template.NotBefore = time.Now().AddDate(0, 0, -2)
	raw, err := x509.CreateCertificate(rand.Reader, template, issuer.Certificate, &key.PublicKey, issuer.key)
	w.Must(err)
	parsed, parseErr := x509.ParseCertificate(raw)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	w.Must(errors.Join(parseErr, keyErr))
	return &Certificate{
		Certificate: parsed, File: w.pemFile("CERTIFICATE", raw), KeyFile: w.pemFile("PRIVATE KEY", private), w: w, key: key,
	}
}

// Revoke writes a revocation list that names one certificate and expires at until. It returns the file's path.
func (c *Certificate) Revoke(revoked *Certificate, until time.Time) string {
	now := time.Now().Add(-time.Hour)
	raw, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number: big.NewInt(1), ThisUpdate: now, NextUpdate: until,
		RevokedCertificateEntries: []x509.RevocationListEntry{{SerialNumber: revoked.SerialNumber, RevocationTime: now}},
	}, c.Certificate, c.key)
	c.w.Must(err)
	return c.w.pemFile("X509 CRL", raw)
}

func (w *World) pemFile(kind string, raw []byte) string {
	path := w.Path("tls.pem")
	w.Must(errors.Join(os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: raw}), 0o600), giveAway(path)))
	return path
}

// ServerSettings returns the settings with which PostgreSQL presents this certificate, and trusts the client
// certificates that the authority clients has issued.
func (c *Certificate) ServerSettings(clients *Certificate) []string {
	return []string{
		"ssl = on", "ssl_cert_file = '" + c.File + "'", "ssl_key_file = '" + c.KeyFile + "'",
		"ssl_ca_file = '" + clients.File + "'",
	}
}

// RelayFlags returns the flags that do for a relay what ServerSettings does for PostgreSQL.
func (c *Certificate) RelayFlags(clients *Certificate) []string {
	return []string{"--tls-cert-file", c.File, "--tls-key-file", c.KeyFile, "--tls-ca-file", clients.File}
}

// Options returns the connection options with which a client presents this certificate.
func (c *Certificate) Options() string { return " sslcert=" + c.File + " sslkey=" + c.KeyFile }

// Verified returns the connection options with which a client trusts only servers that this authority certified.
func (c *Certificate) Verified() string { return " sslmode=verify-full sslrootcert=" + c.File }
