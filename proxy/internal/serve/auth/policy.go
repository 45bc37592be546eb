package auth

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/serve/hba"
	"github.com/walrelay/walrelay/proxy/internal/textfile"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Policy says who may log in, and how, according to the settings and the files that they name. It is immutable.
type Policy struct {
	config.Auth
	// TLS is nil if the relay offers no TLS to consumers.
	TLS *certs.Server
	// rules are nil without auth.hba_file.
	rules hba.Rules
	users map[string]secret
	// own is the role of the relay's upstream connection, and its password if that is known.
	own, ownPassword string
}

// LoadPolicy reads the certificate, users and host rule files that the settings name. It refuses a policy that would
// let nobody in, and a rule that could not work.
func LoadPolicy(settings *config.Config, dialer *upstream.Dialer) (p *Policy, err error) {
	p = &Policy{Auth: settings.Auth, own: dialer.Role(), ownPassword: dialer.Password()}
	if p.TLS, err = certs.Load(settings.TLS); err != nil {
		return nil, err
	}
	if p.UsersFile != "" {
		content, err := textfile.Read(p.UsersFile)
		if err == nil {
			p.users, err = parseUsers(p.UsersFile, content)
		}
		if err != nil {
			return nil, fmt.Errorf("auth.users_file: %w", err)
		}
	}
	if p.HBAFile != "" {
		if p.rules, err = hba.Load(p.HBAFile); err != nil {
			return nil, fmt.Errorf("auth.hba_file: %w", err)
		}
	}
	return p, p.check(settings.TLS, dialer.WhyNoPassword())
}

func (p *Policy) check(settings config.TLS, whyNoPassword string) error {
	byPasswordOnly := p.Method == config.SCRAM
	for _, rule := range p.rules {
		switch {
		case rule.NeedsTLS() && p.TLS == nil:
			return fmt.Errorf("auth.hba_file: %s: a hostssl line needs tls.cert_file and tls.key_file", rule.Where)
		case rule.ClientCert != "" && settings.CAFile == "":
			return fmt.Errorf("auth.hba_file: %s: client certificates can only be checked with tls.ca_file", rule.Where)
		}
		byPasswordOnly = byPasswordOnly && (rule.Method == hba.SCRAM || rule.Method == hba.Reject)
	}
	if byPasswordOnly && p.ownPassword == "" && len(p.users) == 0 {
		const remedy = "Give a password in the connection string, PGPASSWORD or the password file, " +
			"list roles in auth.users_file, or admit local clients without one by --auth trust."
		return protocol.Errorf(protocol.InvalidParameterValue,
			"no password is known for the upstream role %q, so clients cannot be authenticated", p.own).
			WithHint("%s", strings.TrimSpace(whyNoPassword+" "+remedy))
	}
	return nil
}
