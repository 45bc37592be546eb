package check

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
)

// expiryNotice is how long before a certificate or a password expires the check begins to warn.
const expiryNotice = problems.ExpiryNotice

// bundle has the certificates or revocation lists from one source, such as a file that a setting names.
type bundle struct {
	source, remedy string
	certificates   []*x509.Certificate
	lists          []*x509.RevocationList
	err            error
	// alternatives says that one valid certificate is enough, as among authorities. In a chain, all must be valid.
	alternatives bool
	// unheeded says that nobody verifies these certificates, so connections work even if they have expired.
	unheeded bool
}

func readBundles(ctx context.Context, s Subject) (bundles []bundle) {
	if path := s.Config.TLS.CertFile; path != "" {
		b := bundle{source: "tls.cert_file", remedy: "Put a renewed certificate into the file, and have the relay reload it."}
		b.certificates, b.err = certs.Read(path)
		bundles = append(bundles, b)
	}
	if path := s.Config.TLS.CAFile; path != "" {
		b := bundle{
			source:       "tls.ca_file",
			remedy:       "Add the authority's new certificate, and remove the old one once no client needs it.",
			alternatives: true,
		}
		b.certificates, b.err = certs.Read(path)
		bundles = append(bundles, b)
	}
	if path := s.Config.TLS.CRLFile; path != "" {
		b := bundle{
			source: "tls.crl_file",
			remedy: "Have the authority issue a new list, and the relay reload it. Without one its clients are refused.",
		}
		b.lists, b.err = certs.ReadRevocations(path)
		bundles = append(bundles, b)
	}
	if s.Dialer != nil {
		b := bundle{
			source: "the upstream connection's sslcert",
			remedy: "Put a renewed certificate into the file; each new connection reads it.",
		}
		b.certificates, b.err = s.Dialer.ClientCertificates(ctx)
		bundles = append(bundles, b)
	}
	return bundles
}

func (b bundle) judge(now time.Time) (findings []admin.Finding) {
	const topic = admin.TopicCertificate
	if b.err != nil {
		return []admin.Finding{foundError(admin.Failure, topic, fmt.Errorf("%s: %w", b.source, b.err),
			"Name a PEM file that the relay's user can read.")}
	}
	valid := func(c *x509.Certificate) bool { return !now.Before(c.NotBefore) && !now.After(c.NotAfter) }
	invalid := failureIf(!b.unheeded && (!b.alternatives || !slices.ContainsFunc(b.certificates, valid)))
	for _, c := range b.certificates {
		what := fmt.Sprintf("certificate %q of %s", c.Subject, b.source)
		switch {
		case now.After(c.NotAfter):
			findings = append(findings, found(invalid, topic, what+" expired on "+date(c.NotAfter), b.remedy))
		case now.Before(c.NotBefore):
			findings = append(findings, found(invalid, topic, what+" is not valid before "+date(c.NotBefore),
				"Check this machine's clock, or wait until then."))
		case c.NotAfter.Before(now.Add(expiryNotice)):
			findings = append(findings, found(admin.Warning, topic, what+" expires on "+date(c.NotAfter), b.remedy))
		}
	}
	for _, list := range b.lists {
		// Revocation lists are short-lived, so the warning comes only in the last quarter of a list's life.
		if end := list.NextUpdate; !end.IsZero() && end.Sub(now) < min(expiryNotice, end.Sub(list.ThisUpdate)/4) {
			text := fmt.Sprintf("the list of %q in %s ends on %s", list.Issuer, b.source, date(end))
			findings = append(findings, found(failureIf(now.After(end)), topic, text, b.remedy))
		}
	}
	if len(findings) > 0 || len(b.certificates) == 0 {
		return findings
	}
	return []admin.Finding{passed(topic, "%s is valid until %s", b.source, date(certs.Expiry(b.certificates)))}
}
