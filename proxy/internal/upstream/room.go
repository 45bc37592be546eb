package upstream

import (
	"context"
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// RoomMaker frees replication slots and walsenders that the relay holds on the upstream and can do without.
type RoomMaker interface {
	// MakeRoomForSlot comes before a slot is created on the upstream.
	MakeRoomForSlot(ctx context.Context, name protocol.SlotName)
	// MakeRoomForWalsender comes after the upstream has refused a replication connection as one too many. It reports
	// whether another attempt may succeed.
	MakeRoomForWalsender(ctx context.Context) bool
}

// SetRoomMaker has this dialer, and all that share its origin in NewDialer, turn to maker for room on the upstream.
func (d *Dialer) SetRoomMaker(maker RoomMaker) { d.roomMaker.Store(&maker) }

// MakeRoomForSlot must come before a client's command that creates a slot is forwarded. The methods of Conn call it
// themselves. The name is only for the log, and may be empty.
func (d *Dialer) MakeRoomForSlot(ctx context.Context, name protocol.SlotName) {
	if maker := d.roomMaker.Load(); maker != nil {
		(*maker).MakeRoomForSlot(ctx, name)
	}
}

// madeRoomAfter reports whether a connection that has failed with err is worth another attempt.
func (d *Dialer) madeRoomAfter(ctx context.Context, err error) bool {
	maker := d.roomMaker.Load()
	return outOfWalsenders(err) && maker != nil && (*maker).MakeRoomForWalsender(ctx)
}

// outOfWalsenders tells that refusal from other limits on connections, against which giving up a feed does not help.
// They all have one code, but the message names the setting in every language.
func outOfWalsenders(err error) bool {
	return protocol.CodeOf(err) == protocol.TooManyConnections && strings.Contains(err.Error(), "max_wal_senders")
}

// makeRoomForSlot comes before each command that creates a slot. Making room beforehand is better than trying again,
// since an error drops the session's temporary slots. The RoomMaker bounds the wait.
func (c *Conn) makeRoomForSlot(name protocol.SlotName) {
	c.dialer.MakeRoomForSlot(context.Background(), name)
}

// slotsInUse counts the slots that max_replication_slots limits. Those of REPACK have a limit of their own.
const slotsInUse = `(SELECT count(*) FROM pg_catalog.pg_get_replication_slots() ` +
	`WHERE NOT (temporary AND plugin IS NOT DISTINCT FROM 'pgrepack'))`

// occupancyQuery uses the functions behind the views, because a relay adds its own slots and consumers to the views.
// It leaves out the walsenders that the relay has only for a moment.
const occupancyQuery = `SELECT ` + slotsInUse + `, ` +
	`pg_catalog.current_setting('max_replication_slots'), ` +
	`(SELECT count(*) FROM pg_catalog.pg_stat_get_wal_senders() ` +
	`JOIN pg_catalog.pg_stat_get_activity(NULL) USING (pid) WHERE application_name NOT IN ('%s', '%s', '%s')), ` +
	`pg_catalog.current_setting('max_wal_senders')`

// Occupancy returns how many of the server's replication slots and walsenders are in use. The connection must be
// ForControl, and take SQL.
func (c *Conn) Occupancy() (slots, walsenders feedback.Occupancy, err error) {
	name := Purpose(c.dialer.name)
	result, err := c.queryRow(fmt.Sprintf(occupancyQuery, name+ForControl, name+ForLogin, name+ForSurvey), 4)
	if err == nil {
		_, err = fmt.Sscan(strings.Join(result, " "), &slots.Used, &slots.Max, &walsenders.Used, &walsenders.Max)
	}
	return slots, walsenders, err
}
