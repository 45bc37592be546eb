package mirror

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// rivalTime is how long the other hosts have to say that they are primaries too, once one has.
const rivalTime = 500 * time.Millisecond

var (
	errNoPrimary    = errors.New("none of the upstream's hosts is a primary of this cluster")
	errTwoPrimaries = errors.New("more than one primary is in sight")
)

// primary is a session on the one primary among the upstream's hosts.
type primary struct {
	*upstream.Conn
	// dialer has the name of the first relay.
	dialer   *upstream.Dialer
	timeline protocol.TimelineID
	cancel   context.CancelFunc
}

func (p *primary) close() {
	p.Close()
	p.cancel()
}

// arbiter returns what the primary shows of the pair.
func (p *primary) arbiter() (feedback.Arbiter, error) {
	seen, err := p.Arbiter()
	seen.Timeline = p.timeline
	return seen, err
}

// dialPrimary asks all of the upstream's hosts at once, under the first relay's name. It fails unless exactly one is a
// primary, and of the mirror's cluster if the mirror knows that.
func (m *Mirror) dialPrimary(ctx context.Context, first protocol.SlotName, purpose upstream.Purpose) (*primary, error) {
	type answer struct {
		*primary
		err error
	}
	hosts := m.primary.Named(first).Hosts()
	answers := make(chan answer)
	asking, giveUp := context.WithCancel(ctx)
	defer giveUp()
	for _, host := range hosts {
		go func() {
			session, cancel := context.WithCancel(ctx)
			keep := context.AfterFunc(asking, cancel)
			found, err := m.dialHost(session, host, purpose)
			if keep() && err == nil {
				found.cancel = cancel
				answers <- answer{primary: found}
				return
			}
			cancel()
			if err == nil {
				found.Close()
			}
			answers <- answer{err: cmp.Or(err, context.Canceled)}
		}()
	}
	var found []*primary
	cause := errNoPrimary
	for range hosts {
		switch said := <-answers; {
		case said.err == nil:
			found = append(found, said.primary)
			defer time.AfterFunc(rivalTime, giveUp).Stop()
		case !errors.Is(said.err, errNoPrimary):
			cause = said.err
		}
	}
	if len(found) == 1 {
		return found[0], nil
	}
	for _, p := range found {
		p.close()
		cause = errTwoPrimaries
	}
	return nil, cause
}

func (m *Mirror) dialHost(ctx context.Context, host *upstream.Dialer, purpose upstream.Purpose) (*primary, error) {
	conn, err := host.DialArbiter(ctx, purpose)
	if err != nil {
		return nil, err
	}
	identity, err := conn.Identify()
	if ours := m.cluster.Identity().SystemID; err == nil && (!conn.Primary() || ours != 0 && ours != identity.SystemID) {
		err = errNoPrimary
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return &primary{Conn: conn, dialer: host, timeline: identity.Timeline}, nil
}
