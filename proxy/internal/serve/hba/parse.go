package hba

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

func parse(records []record) (rules Rules, err error) {
	for _, r := range records {
		p := parser{fields: r.fields}
		rule, err := p.rule()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.where, err)
		}
		rule.Where = r.where
		rules = append(rules, rule)
	}
	return rules, nil
}

// parser consumes one record's fields.
type parser struct{ fields []field }

func (p *parser) list(what string) (field, error) {
	if len(p.fields) == 0 {
		return nil, fmt.Errorf("the line ends before its %s; write: type database user address method", what)
	}
	f := p.fields[0]
	p.fields = p.fields[1:]
	return f, nil
}

func (p *parser) word(what string) (token, error) {
	f, err := p.list(what)
	if err != nil {
		return token{}, err
	}
	if len(f) != 1 {
		return token{}, fmt.Errorf("a line has one %s", what)
	}
	return f[0], nil
}

func (p *parser) rule() (r Rule, err error) {
	kind, err := p.word("connection type")
	if err != nil {
		return r, err
	}
	r.kind = connectionType(kind.text)
	if !slices.Contains([]connectionType{local, host, hostSSL, hostNoSSL, hostGSS, hostNoGSS}, r.kind) {
		return r, fmt.Errorf("invalid connection type %q; use local, host, hostssl or hostnossl", kind.text)
	}
	if r.databases, err = p.names("database"); err != nil {
		return r, err
	}
	if r.roles, err = p.names("user"); err != nil {
		return r, err
	}
	if slices.ContainsFunc(r.databases, func(n name) bool { return n.is("samerole") || n.is("samegroup") }) ||
		slices.ContainsFunc(r.roles, func(n name) bool { return !n.quoted && strings.HasPrefix(n.text, "+") }) {
		return r, errors.New("the relay cannot know a role's groups before it logs in; list the roles, here or in an @file")
	}
	if r.kind != local {
		if r.address, err = p.address(); err != nil {
			return r, err
		}
	}
	if r.Method, err = p.method(r.kind); err != nil {
		return r, err
	}
	for _, t := range slices.Concat(p.fields...) {
		if err := r.setOption(t.text); err != nil {
			return r, err
		}
	}
	if r.Method == Cert {
		r.ClientCert = VerifyFull
	}
	return r, nil
}

func (p *parser) names(what string) (names []name, err error) {
	f, err := p.list(what)
	for _, t := range f {
		n := name{token: t}
		if expression, is := strings.CutPrefix(t.text, "/"); is {
			if n.pattern, err = regexp.Compile(expression); err != nil {
				return nil, err
			}
		}
		names = append(names, n)
	}
	return names, err
}

var hostName = regexp.MustCompile(`^[\w.-]*[A-Za-z][\w.-]*$`)

func (p *parser) address() (a address, err error) {
	t, err := p.word("address")
	if err != nil {
		return a, err
	}
	a.prefix, err = netip.ParsePrefix(t.text)
	if err == nil {
		return a, nil
	}
	base, err := netip.ParseAddr(t.text)
	if err != nil {
		a.name = t
		if !hostName.MatchString(t.text) {
			return a, fmt.Errorf("invalid address %q; write a range, as in 10.0.0.0/24, or a host name", t.text)
		}
		return a, nil
	}
	if t, err = p.word("mask"); err != nil {
		return a, err
	}
	mask, _ := netip.ParseAddr(t.text)
	ones, bits := net.IPMask(mask.AsSlice()).Size()
	if bits != base.BitLen() {
		return a, fmt.Errorf("invalid mask %q; for one host write %s/%d", t.text, base, base.BitLen())
	}
	return address{prefix: netip.PrefixFrom(base, ones)}, nil
}

func (p *parser) method(kind connectionType) (Method, error) {
	t, err := p.word("method")
	if err != nil {
		return "", err
	}
	method := Method(t.text)
	switch {
	case method == "md5": // PostgreSQL also uses SCRAM for it, where it can.
		return SCRAM, nil
	case method == "ident" && kind == local:
		return Peer, nil
	case method == Peer && kind != local:
		return "", errors.New("the method peer is only for local lines")
	case method == Cert && kind != hostSSL:
		return "", errors.New("the method cert is only for hostssl lines")
	case !slices.Contains([]Method{Trust, Reject, SCRAM, Cert, Peer}, method):
		return "", fmt.Errorf("the relay has no method %q; use scram-sha-256, cert, peer, trust or reject", t.text)
	}
	return method, nil
}

func (r *Rule) setOption(option string) error {
	key, value, _ := strings.Cut(option, "=")
	switch {
	case key != "clientcert" && key != "clientname": // The error omits the value, which may be an LDAP password.
		return fmt.Errorf("the relay has no option %q; it has clientcert and clientname", key)
	case r.kind != hostSSL:
		return fmt.Errorf("%s is only for hostssl lines", key)
	case key == "clientname" && value != "CN" && value != "DN":
		return fmt.Errorf("invalid clientname %q; use CN or DN", value)
	case key == "clientname":
		r.ByDN = value == "DN"
	case CertCheck(value) == VerifyFull, CertCheck(value) == VerifyCA && r.Method != Cert:
		r.ClientCert = CertCheck(value)
	default:
		return fmt.Errorf("invalid clientcert %q; use verify-full, or with another method than cert verify-ca", value)
	}
	return nil
}
