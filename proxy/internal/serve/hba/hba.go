// Package hba reads rules in the format of pg_hba.conf, and finds the rule that applies to a connection.
//
// A line means what it means to PostgreSQL, or the file is refused. No line is ever
// skipped, since a later line might admit a client that the skipped one was to reject.
package hba

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
)

// Method says how a client proves who it is.
type Method string

// The authentication methods that the relay supports.
const (
	Trust  Method = "trust"
	Reject Method = "reject"
	SCRAM  Method = "scram-sha-256"
	Cert   Method = "cert"
	Peer   Method = "peer"
)

// CertCheck is what a rule asks of a client's certificate, if anything.
type CertCheck string

// VerifyCA takes any valid certificate, and VerifyFull only one in the role's name.
const (
	VerifyCA   CertCheck = "verify-ca"
	VerifyFull CertCheck = "verify-full"
)

type connectionType string

const (
	local     connectionType = "local"
	host      connectionType = "host"
	hostSSL   connectionType = "hostssl"
	hostNoSSL connectionType = "hostnossl"
	hostGSS   connectionType = "hostgssenc"
	hostNoGSS connectionType = "hostnogssenc"
)

// Rule is one line of the file.
type Rule struct {
	// Where is the rule's file name and line number.
	Where      string
	Method     Method
	ClientCert CertCheck
	// ByDN compares the role with the certificate's whole subject, and not with its common name.
	ByDN bool

	kind             connectionType
	databases, roles []name
	address          address
}

// NeedsTLS reports whether the rule is only for encrypted connections.
func (r Rule) NeedsTLS() bool { return r.kind == hostSSL }

// Rules are a file's rules, in order. They are immutable.
type Rules []Rule

// Client has the facts about a connection that a rule is chosen by.
type Client struct {
	// Address is the zero value for a Unix socket.
	Address netip.Addr
	TLS     bool
	Role    string
	// Database is empty for physical replication. Logical replication counts as an ordinary connection.
	Database string
}

// Match returns the first rule that applies.
func (rules Rules) Match(ctx context.Context, c Client) (rule Rule, found bool, err error) {
	from := origin{address: c.Address.Unmap().WithZone("")}
	for _, r := range rules {
		if r.takes(c) && slices.ContainsFunc(r.databases, c.inDatabase) && slices.ContainsFunc(r.roles, c.hasRole) &&
			(r.kind == local || from.within(ctx, r.address)) {
			return r, true, nil
		}
		if from.err != nil {
			return Rule{}, false, fmt.Errorf("%s: %w", r.Where, from.err)
		}
	}
	return Rule{}, false, nil
}

func (r Rule) takes(c Client) bool {
	if !c.Address.IsValid() {
		return r.kind == local
	}
	return r.kind == host || r.kind == hostNoGSS || r.kind == hostSSL && c.TLS || r.kind == hostNoSSL && !c.TLS
}

// name is a keyword, a name, or a pattern for names.
type name struct {
	token
	pattern *regexp.Regexp
}

func (n name) matches(text string) bool {
	if n.pattern != nil {
		return n.pattern.MatchString(text)
	}
	return n.is("all") || n.text == text
}

func (c Client) hasRole(n name) bool { return n.matches(c.Role) }

func (c Client) inDatabase(n name) bool {
	switch {
	case c.Database == "" || n.is("replication"):
		return c.Database == "" && n.is("replication")
	case n.is("sameuser"):
		return c.Database == c.Role
	}
	return n.matches(c.Database)
}
