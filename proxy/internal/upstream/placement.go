package upstream

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// placeVerb begins the one command that only a relay understands. The
// wanted positions follow, with commas between them, and then the slot's START_REPLICATION.
const placeVerb = "WALRELAY_PLACE "

// maxWanted is how many positions a Placement can name.
const maxWanted = 64

// Placement asks a relay to give one of its slots the key of a stream, without starting that stream. The slot is
// advanced to the first wanted position from which the relay has exactly what a direct slot would send, or else to
// the present. Only the relay that has the slot can tell how far back that is, since it depends on its margin.
type Placement struct {
	Stream protocol.StartLogical
	Wanted []protocol.LSN
}

// ErrNotInRelay says that the upstream relay does not have a slot, which may be on the primary.
var ErrNotInRelay = errors.New("the upstream relay does not have the slot")

// IsPlacement reports whether a query is the command of a Placement.
func IsPlacement(text string) bool { return strings.HasPrefix(text, placeVerb) }

// ParsePlacement reads a query for which IsPlacement holds.
func ParsePlacement(text string) (p Placement, err error) {
	malformed := protocol.Errorf(protocol.SyntaxError,
		"%stakes 1 to %d positions and a logical START_REPLICATION", placeVerb, maxWanted)
	positions, rest, _ := strings.Cut(strings.TrimPrefix(text, placeVerb), " ")
	for position := range strings.SplitSeq(positions, ",") {
		pos, err := protocol.ParseLSN(position)
		if err != nil || len(p.Wanted) == maxWanted {
			return p, malformed
		}
		p.Wanted = append(p.Wanted, pos)
	}
	command, err := protocol.ParseCommand(rest)
	stream, logical := command.(protocol.StartLogical)
	if err != nil || !logical {
		return p, malformed
	}
	p.Stream = stream
	return p, nil
}

// Place sends a Placement to a relay, and returns where the slot then stands. The connection must have the settings
// of the slot's stream. wanted must be in order and not empty; of too many, the first and the latest are sent.
func (c *Conn) Place(
	ctx context.Context, slot protocol.SlotName, options protocol.OutputOptions, wanted []protocol.LSN,
) (protocol.LSN, error) {
	var positions []string
	for i, pos := range wanted {
		if i == 0 || len(wanted)-i < maxWanted {
			positions = append(positions, pos.String())
		}
	}
	result, err := c.execWaiting(ctx, advanceTimeout, fmt.Sprintf("%s%s START_REPLICATION SLOT %s LOGICAL 0/0 %s",
		placeVerb, strings.Join(positions, ","), slot.Quoted(), options.List()))
	switch {
	case protocol.CodeOf(err) == protocol.SyntaxError: // It has passed the command on to PostgreSQL.
		return 0, protocol.Errorf(protocol.FeatureNotSupported,
			"the upstream relay is too old to say from where it can decode other publications or options").
			WithHint("Upgrade the upstream relay. The consumer then goes on by itself.")
	case err != nil:
		return 0, err
	case len(result) == 0:
		return 0, ErrNotInRelay
	}
	return protocol.ParseLSN(result[0])
}
