// Package certs reads the files for TLS between consumers and the relay, by PostgreSQL's rules.
//
// A file is taken whole or refused, and is not read again until a reload. If there are revocation lists,
// a client's certificate is accepted only if each issuer in its chain has a list that is up to date.
package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

// ALPN is PostgreSQL's name in the TLS handshake.
const ALPN = "postgresql"

// Server is the relay's side of TLS. It is immutable.
type Server struct {
	Config *tls.Config
	// Chain begins with the relay's own certificate.
	Chain []*x509.Certificate
}

// Load reads the files that the settings name. It returns nil if the settings ask for no TLS.
func Load(settings config.TLS) (s *Server, err error) {
	if settings.CertFile == "" {
		return nil, nil
	}
	s = &Server{Config: &tls.Config{
		MinVersion: settings.MinVersion, NextProtos: []string{ALPN}, SessionTicketsDisabled: true,
	}}
	if s.Chain, err = Read(settings.CertFile); err != nil {
		return nil, fmt.Errorf("tls.cert_file: %w", err)
	}
	pair, err := readPair(s.Chain, settings.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("tls.key_file: %w", err)
	}
	s.Config.Certificates = []tls.Certificate{pair}
	if settings.CAFile == "" {
		return s, nil
	}
	authorities, err := Read(settings.CAFile)
	if err != nil {
		return nil, fmt.Errorf("tls.ca_file: %w", err)
	}
	s.Config.ClientAuth, s.Config.ClientCAs = tls.VerifyClientCertIfGiven, x509.NewCertPool()
	for _, authority := range authorities {
		s.Config.ClientCAs.AddCert(authority)
	}
	if settings.CRLFile == "" {
		return s, nil
	}
	lists, err := ReadRevocations(settings.CRLFile)
	if err != nil {
		return nil, fmt.Errorf("tls.crl_file: %w", err)
	}
	s.Config.VerifyConnection = func(state tls.ConnectionState) (err error) {
		for _, chain := range state.VerifiedChains {
			for i := range len(chain) - 1 {
				if err == nil {
					err = checkRevoked(chain[i], chain[i+1], lists)
				}
			}
		}
		return err
	}
	return s, nil
}

// Expiry returns the earliest time at which one of the certificates expires. There must be at least one.
func Expiry(certificates []*x509.Certificate) time.Time {
	first := slices.MinFunc(certificates, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	return first.NotAfter
}

// Read returns a file's certificates, and passes over a key among them.
func Read(path string) ([]*x509.Certificate, error) {
	return readBlocks(path, "CERTIFICATE", x509.ParseCertificate)
}

// ReadRevocations returns a file's lists of revoked certificates.
func ReadRevocations(path string) ([]*x509.RevocationList, error) {
	return readBlocks(path, "X509 CRL", func(raw []byte) (*x509.RevocationList, error) {
		list, err := x509.ParseRevocationList(raw)
		if err != nil {
			return nil, fmt.Errorf(
				"%w; a list must be of version 2, which openssl ca writes if its settings have a crlnumber", err)
		}
		return list, nil
	})
}

func readBlocks[T any](path, kind string, parse func([]byte) (T, error)) (all []T, err error) {
	content, err := textfile.Read(path)
	if err != nil {
		return nil, err
	}
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != kind {
			continue
		}
		item, err := parse(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		all = append(all, item)
	}
	// pem.Decode passes over a malformed block, which might be a list of revocations.
	if begun := bytes.Count(content, []byte("BEGIN "+kind+"-")); begun != len(all) || begun == 0 {
		return nil, fmt.Errorf("%s is not in PEM format, with whole blocks that begin with -----BEGIN %s-----", path, kind)
	}
	return all, nil
}

func readPair(chain []*x509.Certificate, keyFile string) (pair tls.Certificate, err error) {
	info, err := os.Stat(keyFile)
	if err != nil {
		return pair, err
	}
	forbidden := os.FileMode(0o077)
	if stat, is := info.Sys().(*syscall.Stat_t); is && stat.Uid == 0 {
		forbidden = 0o037
	}
	if info.Mode()&forbidden != 0 {
		return pair, fmt.Errorf("%s has group or world access; give it mode 0600, or 0640 if root owns it", keyFile)
	}
	key, err := textfile.Read(keyFile)
	if err != nil {
		return pair, err
	}
	if bytes.Contains(key, []byte("BEGIN ENCRYPTED")) || bytes.Contains(key, []byte(",ENCRYPTED")) {
		return pair, fmt.Errorf("%s has a passphrase; remove it with openssl pkey", keyFile)
	}
	var certificates []byte
	for _, certificate := range chain {
		certificates = append(certificates, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw})...)
	}
	if pair, err = tls.X509KeyPair(certificates, key); err != nil {
		return pair, fmt.Errorf("%s is not the key of the first certificate in tls.cert_file: %w", keyFile, err)
	}
	return pair, nil
}

// checkRevoked fails if the certificate is revoked. Like PostgreSQL, it also fails if the issuer has no list that is
// up to date.
func checkRevoked(certificate, issuer *x509.Certificate, lists []*x509.RevocationList) error {
	err := fmt.Errorf("tls.crl_file has no list of %q that is up to date", issuer.Subject)
	for _, list := range lists {
		switch {
		case !bytes.Equal(list.RawIssuer, certificate.RawIssuer) || list.CheckSignatureFrom(issuer) != nil:
		case slices.ContainsFunc(list.RevokedCertificateEntries, func(e x509.RevocationListEntry) bool {
			return e.SerialNumber.Cmp(certificate.SerialNumber) == 0
		}):
			return fmt.Errorf("the certificate of %q is revoked", certificate.Subject)
		case list.NextUpdate.IsZero() || time.Now().Before(list.NextUpdate):
			err = nil
		}
	}
	return err
}
