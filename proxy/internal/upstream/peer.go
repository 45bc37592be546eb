package upstream

import (
	"maps"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// PeerSetting is how relays recognize each other. A relay sets it at the start of its own replication
// connections, and a relay that gets it reports it back. PostgreSQL takes any name with a dot for
// the setting of an extension that is not loaded, and does not report it.
const PeerSetting = "walrelay.peer"

// ForwardedParameter is what a relay reports as "on" to a relay downstream, before it forwards a command on
// a slot.
const ForwardedParameter = "walrelay.forwarded"

// Peer is a value of PeerSetting. It is empty for any party that is not a relay.
type Peer string

const (
	// RelayPeer is a relay that consumes or serves streams.
	RelayPeer Peer = "relay"
	// MirrorPeer is a mirror, or a promoted one, that has commands for its first relay.
	MirrorPeer Peer = "mirror"
	// TunnelPeer is a client whose connection a relay forwards. Its address is that relay's, and not its own.
	TunnelPeer Peer = "tunnel"
	// StandInPeer is a relay's stand-in. It votes as the consumer that it stands for, and needs none of the WAL.
	StandInPeer Peer = "stand-in"
)

// IsRelay reports whether the party has identified itself as a relay of either kind.
func (p Peer) IsRelay() bool { return p == RelayPeer || p == MirrorPeer }

// identified returns a dialer that sets PeerSetting. An ordinary connection does not set it, since a pooler would
// refuse the parameter. Of those that stand for a client's, only a tunnel that could copy a table does.
func (d *Dialer) identified(purpose Purpose) *Dialer {
	peer := RelayPeer
	switch {
	case purpose == forTunnel && d.target.Mode == Logical:
		peer = TunnelPeer
	case d.target.Mode == Ordinary, purpose == forTunnel, purpose == ForLogin:
		return d
	case purpose == ForMirror:
		peer = MirrorPeer
	}
	target := d.target
	target.Settings = map[string]string{PeerSetting: string(peer)}
	maps.Copy(target.Settings, d.target.Settings)
	return d.To(target)
}

// Relay reports whether the server is another relay.
func (c *Conn) Relay() bool { return Peer(c.Parameters()[PeerSetting]).IsRelay() }

// Forwarded reports whether the server is a relay that tunnels this connection's stream.
func (c *Conn) Forwarded() bool { return c.forwarded }

// Primary reports whether the server writes its own WAL. A standby or a relay that lacks some WAL may only be behind.
func (c *Conn) Primary() bool { return !c.Standby() && !c.Relay() }

// MirrorRefusal is the message with which a mirror that is not promoted refuses every login.
const MirrorRefusal = "this relay is a mirror, and its slots cannot be used or changed"

// RefusedByMirror reports whether a login has failed because the server is such a mirror.
func RefusedByMirror(err error) bool {
	return protocol.CodeOf(err) == protocol.CannotConnectNow && strings.Contains(err.Error(), MirrorRefusal)
}
