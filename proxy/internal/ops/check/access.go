package check

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func (f *facts) judgeLogins(s server) (findings []admin.Finding) {
	for _, l := range s.logins {
		topic, level, what := admin.TopicPhysicalLogin, admin.Failure, "physical replication"
		if l.database != "" {
			topic, level = admin.TopicLogicalLogin, f.logicalLevel()
			what = fmt.Sprintf("logical replication in database %q", l.database)
		}
		if l.err == nil {
			findings = append(findings, passed(topic, "role %q can log in for %s", s.role, what))
			continue
		}
		findings = append(findings, found(level, topic, fmt.Sprintf("%s: %v", what, l.err), s.loginRemedy(l)))
	}
	return findings
}

// loginRemedy returns the hint for a login that failed.
func (s server) loginRemedy(l login) string {
	role := identifier(s.role)
	switch protocol.CodeOf(l.err) {
	case protocol.InvalidPassword:
		return cmp.Or(s.whyNoPassword, "Correct the password in the connection string, PGPASSWORD or the password file. "+
			"The upstream says the same if the role is missing, or its password has expired.")
	case protocol.UnableToConnect:
		return "The relay broke off. Compare the connection string's host, " +
			"sslmode, sslrootcert, channel_binding and require_auth with what the upstream offers."
	case protocol.InvalidAuthorization:
		return fmt.Sprintf("The role must exist and have LOGIN, "+
			"and the upstream's pg_hba.conf needs a line such as this, and a reload: %s", s.hbaLine(l.database))
	case protocol.InsufficientPrivilege:
		replicates := s.usage != nil && (s.usage.Replication || s.usage.Superuser) ||
			s.logins[0].database == "" && s.logins[0].err == nil
		alter := fmt.Sprintf("ALTER ROLE %s REPLICATION;", role)
		grant := fmt.Sprintf("GRANT CONNECT ON DATABASE %s TO %s;", identifier(l.database), role)
		switch {
		case l.database == "" || s.usage != nil && !replicates:
			return "On the primary, run: " + alter
		case replicates:
			return "On the primary, run: " + grant
		}
		return "On the primary, run: " + alter + " " + grant
	case protocol.InvalidCatalogName:
		return "Name a database that exists as dbname in the connection string."
	case protocol.TooManyConnections:
		return "Raise max_wal_senders and restart the upstream, or end a stream. Its wal_level must be replica or logical."
	default:
		return "See the upstream's log."
	}
}

// hbaLine returns a line for pg_hba.conf that admits the relay to a database, or to physical replication if database is
// empty.
func (s server) hbaLine(database string) string {
	if database == "" {
		database = "replication"
	} else {
		database = identifier(database)
	}
	if strings.HasPrefix(s.address, "/") {
		return fmt.Sprintf("local %s %s scram-sha-256", database, identifier(s.role))
	}
	from := "RELAY_ADDRESS/32"
	if s.usage != nil {
		if address, err := netip.ParseAddr(s.usage.ClientAddress); err == nil {
			from = netip.PrefixFrom(address, address.BitLen()).String()
		}
	}
	return fmt.Sprintf("host %s %s %s scram-sha-256", database, identifier(s.role), from)
}

var plainName = regexp.MustCompile(`^[a-z_][a-z0-9_]*$`)

func identifier(name string) string {
	if plainName.MatchString(name) {
		return name
	}
	return protocol.QuoteIdentifier(name)
}

func (f *facts) judgeRole(s server) (findings []admin.Finding) {
	if s.usage == nil {
		return nil
	}
	if s.usage.Superuser {
		findings = append(findings, found(admin.Warning, admin.TopicRole,
			fmt.Sprintf("role %q is a superuser, and so is each consumer that logs in as it", s.role),
			"Give the relay a role that has only LOGIN and REPLICATION, and SELECT on what subscribers copy."))
	}
	if ends := s.usage.PasswordExpires; !ends.IsZero() && ends.Before(f.now.Add(expiryNotice)) {
		findings = append(findings, found(admin.Warning, admin.TopicRole,
			fmt.Sprintf("the password of role %q is valid only until %s", s.role, date(ends)),
			fmt.Sprintf("On the primary, give it a later date with ALTER ROLE %s VALID UNTIL.", identifier(s.role))))
	}
	return findings
}

func (f *facts) judgeTransport(s server) []admin.Finding {
	const topic, remedy = admin.TopicEncryption, "Set sslmode=verify-full and sslrootcert in the connection string."
	var finding admin.Finding
	switch t := s.transport; {
	case t.Verified:
		finding = passed(topic, "the connection is encrypted, and the server's certificate verified")
	case t.Local:
		finding = passed(topic, "the connection does not leave this machine")
	case len(t.Chain) == 0:
		finding = found(admin.Warning, topic, "the connection is not encrypted, and carries all of the cluster's data",
			"Turn ssl on at the upstream. "+remedy)
	default:
		finding = found(admin.Warning, topic,
			"the server's certificate is not verified, so another machine could pose as it", remedy)
	}
	chain := bundle{
		source: "the upstream's ssl_cert_file", remedy: "Renew it, and reload the upstream.",
		certificates: s.transport.Chain, unheeded: !s.transport.Verified,
	}
	return append([]admin.Finding{finding}, chain.judge(f.now)...)
}
