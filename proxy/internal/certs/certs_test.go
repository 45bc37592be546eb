package certs

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/proxy/config"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func encode(kind string, raw []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: raw}))
}

func file(t *testing.T, mode os.FileMode, blocks ...string) string {
	path := filepath.Join(t.TempDir(), "file.pem")
	must(t, os.WriteFile(path, []byte(strings.Join(blocks, "")), mode))
	must(t, os.Chmod(path, mode))
	return path
}

// identity is a certificate with its key.
type identity struct {
	*x509.Certificate
	key             ed25519.PrivateKey
	certPEM, keyPEM string
}

// issue returns a certificate that can sign others. Without an issuer it signs itself.
func issue(t *testing.T, issuer *identity, name string, life time.Duration) *identity {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(life),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	if issuer == nil {
		issuer = &identity{Certificate: template, key: private}
	}
	raw, err := x509.CreateCertificate(rand.Reader, template, issuer.Certificate, public, issuer.key)
	must(t, err)
	certificate, err := x509.ParseCertificate(raw)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	return &identity{certificate, private, encode("CERTIFICATE", raw), encode("PRIVATE KEY", key)}
}

// list returns a list of revoked certificates that is up to date for so long.
func (i *identity) list(t *testing.T, life time.Duration, revoked ...*identity) string {
	now := time.Now()
	template := &x509.RevocationList{
		Number: big.NewInt(1), ThisUpdate: now.Add(-2 * time.Hour), NextUpdate: now.Add(life),
	}
	for _, r := range revoked {
		entry := x509.RevocationListEntry{SerialNumber: r.SerialNumber, RevocationTime: now}
		template.RevokedCertificateEntries = append(template.RevokedCertificateEntries, entry)
	}
	raw, err := x509.CreateRevocationList(rand.Reader, template, i.Certificate, i.key)
	must(t, err)
	return encode("X509 CRL", raw)
}

func TestAChainIsLoadedFromAFileThatHasTheKeyToo(t *testing.T) {
	root := issue(t, nil, "root", time.Hour)
	relay := issue(t, root, "relay", 2*time.Hour)
	path := file(t, 0o600, relay.certPEM, relay.keyPEM, root.certPEM)
	server, err := Load(config.TLS{CertFile: path, KeyFile: path, MinVersion: tls.VersionTLS13})
	must(t, err)
	if len(server.Config.Certificates[0].Certificate) != 2 || !server.Chain[0].Equal(relay.Certificate) ||
		server.Config.MinVersion != tls.VersionTLS13 || server.Config.ClientAuth != tls.NoClientCert {
		t.Errorf("got %+v", server.Config)
	}
	if got := Expiry(server.Chain); !got.Equal(root.NotAfter) {
		t.Errorf("the chain expires at %v, but its root at %v", got, root.NotAfter)
	}
	if server, err := Load(config.TLS{}); server != nil || err != nil {
		t.Errorf("without settings: %v, %v", server, err)
	}
}

func TestABadFileIsRefusedAndNamed(t *testing.T) {
	relay, other := issue(t, nil, "relay", time.Hour), issue(t, nil, "other", time.Hour)
	cert, key := file(t, 0o644, relay.certPEM), file(t, 0o600, relay.keyPEM)
	cutList := file(t, 0o644, relay.list(t, time.Hour), relay.list(t, time.Hour, other)[:80])
	for _, c := range []struct {
		settings       config.TLS
		setting, cause string
	}{
		{config.TLS{CertFile: key, KeyFile: key}, "tls.cert_file", "not in PEM format"},
		{config.TLS{CertFile: cert, KeyFile: file(t, 0o604, relay.keyPEM)}, "tls.key_file", "world access"},
		{config.TLS{CertFile: cert, KeyFile: file(t, 0o660, relay.keyPEM)}, "tls.key_file", "world access"},
		{config.TLS{CertFile: cert, KeyFile: file(t, 0o600, other.keyPEM)}, "tls.key_file", "is not the key"},
		{
			config.TLS{CertFile: cert, KeyFile: file(t, 0o600, encode("ENCRYPTED PRIVATE KEY", nil))},
			"tls.key_file", "has a passphrase",
		},
		{config.TLS{CertFile: cert, KeyFile: key, CAFile: file(t, 0o644)}, "tls.ca_file", "not in PEM format"},
		{config.TLS{CertFile: cert, KeyFile: key, CAFile: cert, CRLFile: cutList}, "tls.crl_file", "whole blocks"},
	} {
		_, err := Load(c.settings)
		if text := fmt.Sprint(err); !strings.HasPrefix(text, c.setting) || !strings.Contains(text, c.cause) {
			t.Errorf("got %v, want %s: %s", err, c.setting, c.cause)
		}
	}
}

func TestEveryIssuerInAClientsChainNeedsACurrentList(t *testing.T) {
	const hour = time.Hour
	root := issue(t, nil, "root", hour)
	middle, namesake := issue(t, root, "middle", hour), issue(t, root, "middle", hour)
	client := issue(t, middle, "client", hour)
	state := tls.ConnectionState{
		VerifiedChains: [][]*x509.Certificate{{client.Certificate, middle.Certificate, root.Certificate}},
	}
	own, ofRoot, ofMiddle := file(t, 0o600, root.certPEM, root.keyPEM), root.list(t, hour), middle.list(t, hour)
	for name, c := range map[string]struct{ lists, want string }{
		"both lists":         {ofRoot + ofMiddle, "<nil>"},
		"no list of root":    {ofMiddle, `no list of "CN=root"`},
		"an outdated list":   {ofRoot + middle.list(t, -hour), `no list of "CN=middle"`},
		"a namesake's list":  {ofRoot + namesake.list(t, hour), `no list of "CN=middle"`},
		"a revoked client":   {ofRoot + ofMiddle + middle.list(t, -hour, client), `"CN=client" is revoked`},
		"a revoked issuer":   {root.list(t, hour, middle) + ofMiddle, `"CN=middle" is revoked`},
		"another is revoked": {root.list(t, hour, namesake) + ofMiddle, "<nil>"},
	} {
		server, err := Load(config.TLS{CertFile: own, KeyFile: own, CAFile: own, CRLFile: file(t, 0o644, c.lists)})
		must(t, err)
		if err := server.Config.VerifyConnection(state); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s: got %v, want %s", name, err, c.want)
		}
	}
}
