package logical

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// itemRoomInterval is how often a feed that has refused an item looks whether there is more room.
const itemRoomInterval = 100 * time.Millisecond

// oversizeError ends a stream whose open item fits neither into the size limit nor beside it.
type oversizeError struct {
	problem *protocol.Error
	refusal feedback.ItemRoom
}

func (e *oversizeError) Error() string { return e.problem.Error() }
func (e *oversizeError) Unwrap() error { return e.problem }

// checkItemRoom fails if retention has refused the item that is being received.
func (in *intake) checkItemRoom() error {
	room := in.feed.ItemRoom()
	if !room.Refused || !in.packer.open || room.From != in.packer.End() {
		return nil
	}
	item := in.packer.item
	name := fmt.Sprintf("transaction %d, which commits at %s,", item.XID, item.Position)
	if item.Position == 0 { // An opaque plugin has yet to tell.
		name = fmt.Sprintf("transaction %d", item.XID)
	}
	if item.Kind == feedlog.ItemMessage {
		name = fmt.Sprintf("the logical message at %s", item.End)
	}
	problem := protocol.Errorf(protocol.DiskFull, "%s is too large for the spool's volume", name).
		WithDetail("It had reached %dMB when it was discarded. The upstream keeps it, and WAL piles up there.",
			room.Size>>20).
		WithHint("Free or grow the volume. The feed tries again once it has clearly more room.")
	return &oversizeError{problem: problem, refusal: room}
}

// awaitItemRoom returns once it is worth having a refused item decoded again, or ctx ends.
func (s *source) awaitItemRoom(ctx context.Context, refusal feedback.ItemRoom) {
	for notify.Pause(ctx, itemRoomInterval, nil) {
		if room := s.feed.ItemRoom(); !room.Refused && room.WorthRetrying(refusal) {
			return
		}
	}
}
