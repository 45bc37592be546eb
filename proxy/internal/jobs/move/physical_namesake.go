package move

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// physicalNamesakes are the namesakes of physical slots.
type physicalNamesakes struct{ Options }

func (p physicalNamesakes) dial(ctx context.Context, _ catalog.Slot) (*cluster.Conn, error) {
	return p.Control.Physical(ctx)
}

func (physicalNamesakes) look(
	ctx context.Context, conn *upstream.Conn, name protocol.SlotName,
) (feedback.Sighting, error) {
	slot, err := conn.InspectSlot(ctx, name)
	if err != nil || !slot.Exists {
		return feedback.Sighting{}, err
	}
	seen := feedback.Sighting{
		Exists: true, Position: slot.Position, Inexact: slot.Hidden,
		OtherType: slot.Logical, Usable: slot.Position != 0 || slot.Hidden,
	}
	if slot.Hidden { // No slot is past the end of the WAL.
		identity, err := conn.Identify()
		if err != nil {
			return seen, err
		}
		seen.Position = identity.Flushed
	}
	if conn.HasSynchronizedSlots() {
		list, err := conn.Show(upstream.SynchronizedSlotsSetting)
		if err != nil {
			return seen, err
		}
		seen.Synchronized = upstream.Lists(list, string(name))
	}
	return seen, nil
}

func (p physicalNamesakes) secure(ctx context.Context) error { return p.ConfirmHorizon(ctx) }

// create does not wait for the consumer. One that goes to the upstream too early gets an error there.
func (physicalNamesakes) create(_ context.Context, conn *upstream.Conn, record catalog.Slot) (protocol.LSN, error) {
	return 0, conn.CreateSlot(record.Name)
}

// handOver leaves the consumer's xmins on the namesake, unless the consumer is there already.
func (physicalNamesakes) handOver(
	_ context.Context, conn *upstream.Conn, record catalog.Slot,
) (feedback.Namesake, error) {
	err := conn.VisitSlot(record.Name, &record.Horizon)
	if protocol.CodeOf(err) == protocol.ObjectInUse {
		err = nil
	}
	return record.Namesake, err
}
