package mirror

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// protocolVersion is the version of the mirror protocol. It covers the requests and their answers, the format of a
// catalog.JournalEntry, and the meaning of the mirrored records. Two relays work together only if theirs are equal.
const protocolVersion = 1

// upgradeHint is the remedy for a pair of mixed versions.
const upgradeHint = "Upgrade the two relays together. Until then the mirror keeps its copy, and counts as absent."

// introduction is what a relay says of itself in the handshake. The first relay answers a hello with its own.
//
// The fields keep their names and meanings in every version. So any two relays can tell that their versions differ,
// and a replaced relay of any version understands its successor's notice.
type introduction struct {
	// Protocol is the relay's protocolVersion. Releases from before the handshake have none.
	Protocol uint32 `json:"protocol,omitzero"`
	// Release is the program's version. It only appears in messages.
	Release string            `json:"release,omitzero"`
	Name    protocol.SlotName `json:"name"`
	// Lineage and Generation are zero for a mirror that has copied nothing.
	Lineage    uint64 `json:"lineage,omitzero"`
	Generation uint32 `json:"generation,omitzero"`
	// Replace makes a hello a notice: the mirror was promoted to Generation, and its predecessor must stop.
	Replace bool `json:"replace,omitzero"`
}

// introduce returns the introduction of a relay of this program.
func introduce(name protocol.SlotName, role catalog.Role, release string) introduction {
	return introduction{
		Protocol: protocolVersion, Release: release, Name: name, Lineage: role.Lineage, Generation: role.Generation,
	}
}

// version describes the relay's version of the protocol, for use in a message.
func (i introduction) version() string {
	if i.Protocol == 0 {
		return "an earlier release's mirror protocol"
	}
	return fmt.Sprintf("version %d of the mirror protocol (release %.64q)", i.Protocol, i.Release)
}

// otherVersion returns the refusal of a pair whose versions of the protocol differ. Mirrors from before the handshake
// show its hint, which they would replace if the code were FeatureNotSupported.
func otherVersion(mirror, first introduction) *protocol.Error {
	return protocol.Errorf(protocol.ProtocolViolation, "the mirror %q speaks %s, and the first relay speaks %s",
		mirror.Name, mirror.version(), first.version()).WithHint(upgradeHint)
}

// hello is the first command of a mirror's connection. It confirms nothing.
type hello struct {
	introduction
	// Stamp is the stamp of the mirror's copy of the catalog.
	Stamp feedback.Stamp `json:"stamp,omitzero"`
}

func (h hello) command() string { return keyword + string(encode(h)) }

// checkAnswer fails unless the outcome of the hello shows a first relay of this version that accepts the mirror.
func (h hello) checkAnswer(rows [][]string, err error) error {
	code := protocol.CodeOf(err)
	switch {
	case code == protocol.FeatureNotSupported:
		// A relay from before the handshake has this code for an unknown command, and PostgreSQL has it for SQL on
		// a physical connection.
		return protocol.Errorf(protocol.ProtocolViolation,
			"the server in mirror.of is a relay of an earlier release, or no relay: it does not speak %s",
			h.version()).WithHint(upgradeHint)
	case code == protocol.SyntaxError:
		return protocol.Describe(err).WithHint("mirror.of must lead to a relay, with the same upstream.physical.")
	case err != nil:
		return err
	}
	first, _, err := decodeAnswer[introduction](rows)
	if err != nil {
		return err
	}
	if first.Protocol != h.Protocol {
		return otherVersion(h.introduction, first)
	}
	return nil
}

// greeter opens connections to the first relay that have passed the handshake. It is safe for concurrent use.
type greeter struct {
	first *upstream.Dialer
	// hello describes the mirror's copy as it is now. A feed's stream reads it without the mirror's lock, since the
	// holder of that lock may be waiting for the stream to end.
	hello atomic.Pointer[hello]
	// heard is when the first relay last answered a hello or a poll, or else when the mirror started.
	heard atomic.Pointer[time.Time]
}

func (g *greeter) noteHeard() { g.heard.Store(new(time.Now())) }

// silence returns how long the mirror has not heard from the first relay.
func (g *greeter) silence() time.Duration { return time.Since(*g.heard.Load()) }

// Dial opens a connection, and does the handshake on it.
func (g *greeter) Dial(ctx context.Context, purpose upstream.Purpose) (*upstream.Conn, error) {
	conn, err := g.first.Dial(ctx, purpose)
	if err != nil {
		return nil, err
	}
	own := g.hello.Load()
	if err := own.checkAnswer(conn.Query(own.command())); err != nil {
		conn.Close()
		return nil, err
	}
	g.noteHeard()
	return conn, nil
}
