package hba

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// address is a rule's address field: an IP range, or else a keyword or a host name.
type address struct {
	prefix netip.Prefix
	name   token
}

// origin is where a client comes from.
type origin struct {
	address netip.Addr
	// names are the host names of the address. They are looked up once, if a rule needs them.
	names    []string
	lookedUp bool
	// err says that a rule could not be applied.
	err error
}

func (o *origin) within(ctx context.Context, a address) bool {
	switch {
	case a.prefix.IsValid():
		return a.prefix.Contains(o.address)
	case a.name.is("all"):
		return true
	case a.name.is("samehost"), a.name.is("samenet"):
		own, err := net.InterfaceAddrs()
		o.err = err
		return slices.ContainsFunc(own, func(each net.Addr) bool {
			prefix, _ := netip.ParsePrefix(each.String())
			return prefix.Addr() == o.address || a.name.is("samenet") && prefix.Contains(o.address)
		})
	}
	if !o.lookedUp {
		o.names, _ = net.DefaultResolver.LookupAddr(ctx, o.address.String())
		o.lookedUp = true
	}
	wanted := strings.ToLower(a.name.text)
	return slices.ContainsFunc(o.names, func(found string) bool {
		name := strings.ToLower(strings.TrimSuffix(found, "."))
		return (name == wanted || wanted[0] == '.' && strings.HasSuffix(name, wanted)) && o.answersTo(ctx, found)
	})
}

// answersTo reports whether a name resolves to the client's address. A reverse lookup alone proves nothing, since the
// owner of an address can give it any name.
func (o *origin) answersTo(ctx context.Context, name string) bool {
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	return slices.ContainsFunc(addresses, func(each netip.Addr) bool { return each.Unmap() == o.address })
}
