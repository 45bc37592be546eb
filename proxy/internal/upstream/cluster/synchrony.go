package cluster

import (
	"cmp"
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// synchronyInterval is how often the relay asks whom the upstream waits for. No stream is told of a reload.
const synchronyInterval = 500 * time.Millisecond

// Synchrony says whom the upstream's commits and logical streams wait for. It is immutable.
type Synchrony struct {
	feedback.Synchrony
	// Known says that the settings have been read since the relay started.
	Known bool
	// OnStandby says that the upstream is a standby, on which the settings have no effect until a promotion.
	OnStandby bool
	// StandbyNames and SlotNames are the two settings as the upstream shows them.
	StandbyNames, SlotNames string
}

// Synchrony returns the settings as they were last read.
func (c *Cluster) Synchrony() *Synchrony { return cmp.Or(c.synchrony.Load(), &unknownSynchrony) }

var unknownSynchrony Synchrony

// WaitsFor returns whom the upstream waits for. A standby waits for nobody, whatever its settings say. Until the
// settings have been read, it goes by the stored synchronized_standby_slots.
func (c *Cluster) WaitsFor() feedback.Synchrony {
	switch synchrony := c.Synchrony(); {
	case !synchrony.Known:
		stored, _ := c.Setting(upstream.SynchronizedSlotsSetting)
		return feedback.Synchrony{Slots: protocol.ParseStandbyNames(stored)}
	case synchrony.OnStandby:
		return feedback.Synchrony{}
	default:
		return synchrony.Synchrony
	}
}

// SynchronyChanged is closed once Synchrony returns something else.
func (c *Cluster) SynchronyChanged() <-chan struct{} { return c.synchronyChanged.Next() }

// ReadSynchrony comes before a stream from a server, so that the stream's first report does not count by mistake.
// It leaves out a relay, which counts no relay's report unless that is named, and may not know in an outage.
func (c *Cluster) ReadSynchrony(conn *upstream.Conn) error {
	if conn.Relay() {
		return nil
	}
	return c.readSynchrony(conn)
}

func (c *Cluster) readSynchrony(conn *upstream.Conn) (err error) {
	next := Synchrony{Known: true}
	if next.StandbyNames, err = conn.Show(upstream.StandbyNamesSetting); err != nil {
		return err
	}
	if conn.HasSynchronizedSlots() {
		if next.SlotNames, err = conn.Show(upstream.SynchronizedSlotsSetting); err != nil {
			return err
		}
	}
	next.OnStandby = conn.Standby() && !conn.Relay()
	if last := c.Synchrony(); last.Known && last.OnStandby == next.OnStandby &&
		last.StandbyNames == next.StandbyNames && last.SlotNames == next.SlotNames {
		return nil
	}
	next.Standbys, next.Slots = protocol.ParseStandbyNames(next.StandbyNames), protocol.ParseStandbyNames(next.SlotNames)
	c.synchrony.Store(&next)
	c.synchronyChanged.Fire()
	return nil
}

// Reached reports whether the relay is in touch with an upstream that it can use.
func (c *Cluster) Reached() bool {
	state := c.Status().State
	return state != feedback.StreamConnecting && state != feedback.StreamHalted
}

// WatchSynchrony keeps Synchrony up to date, on a connection of its own, until that fails or the relay goes to
// another server. It calls read whenever it has read the settings.
func (c *Cluster) WatchSynchrony(ctx context.Context, read func()) error {
	ctx, stop := notify.Until(ctx, c.Interrupted(), nil)
	defer stop()
	// The streams have the first claim on the upstream's walsenders.
	if !c.Reached() {
		return nil
	}
	dialer := c.dialer
	if !c.config.Physical {
		dialer = dialer.To(upstream.Target{Mode: upstream.Logical})
	}
	conn, err := dialer.Dial(ctx, upstream.ForSettings)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := c.Verify(conn); err != nil {
		return err
	}
	for more := true; more; more = notify.Pause(ctx, synchronyInterval, nil) {
		if err := c.readSynchrony(conn); err != nil {
			return err
		}
		read()
		// The mode of acknowledgement goes by the stored setting, which is known also before the first connection.
		if stored, _ := c.Setting(upstream.SynchronizedSlotsSetting); stored != c.Synchrony().SlotNames {
			if err := c.ReadSettings(conn); err != nil {
				return err
			}
		}
	}
	return nil
}

// Votes reports whether commits on the upstream may wait for the stream of one of the relay's own slots.
func (c *Cluster) Votes(slot protocol.SlotName) bool { return c.Synchrony().Standbys.Has(string(slot)) }

// Abstains reports whether a stream of the relay's own, on a connection with that application_name, must leave the
// flush position out of its reports. A relay upstream knows it for what it is, unless that one only forwards it.
func (c *Cluster) Abstains(conn *upstream.Conn, name protocol.SlotName) bool {
	synchrony := c.Synchrony()
	if conn.Relay() && !conn.Forwarded() || synchrony.OnStandby {
		return false
	}
	return !synchrony.Known || synchrony.Abstains(name, c.dialer.Name())
}
