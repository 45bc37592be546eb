package overlay

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// needs says which parts of the state a statement uses.
type needs struct{ slots, senders, activity, signals bool }

// state is what rewritten SQL knows of the relay. Rows have the views' column names. A
// server takes the ones that its version has, with its own types, and the rest are NULL.
type state struct {
	Slots   map[protocol.SlotName]slotRow `json:"slots"`
	Senders []senderRow                   `json:"senders"`
	// Processes are the replication sessions.
	Processes map[uint32]processRow `json:"processes,omitzero"`
	// Readings are for the calls that get or peek at changes.
	Readings map[int]reading `json:"readings,omitzero"`
	// End is where a new physical slot reserves WAL.
	End protocol.LSN `json:"end"`
}

type slotRow struct {
	Name          protocol.SlotName `json:"slot_name"`
	Plugin        string            `json:"plugin,omitzero"`
	Type          string            `json:"slot_type"`
	Database      string            `json:"database,omitzero"`
	Temporary     bool              `json:"temporary"`
	Active        bool              `json:"active"`
	ActivePID     uint32            `json:"active_pid,omitzero"`
	Xmin          uint32            `json:"xmin,omitzero"`
	CatalogXmin   uint32            `json:"catalog_xmin,omitzero"`
	Restart       protocol.LSN      `json:"restart_lsn,omitzero"`
	Confirmed     protocol.LSN      `json:"confirmed_flush_lsn,omitzero"`
	WALStatus     string            `json:"wal_status,omitzero"`
	TwoPhase      bool              `json:"two_phase"`
	TwoPhaseAt    protocol.LSN      `json:"two_phase_at,omitzero"`
	InactiveSince time.Time         `json:"inactive_since,omitzero"`
	Conflicting   *bool             `json:"conflicting,omitzero"`
	Invalidation  string            `json:"invalidation_reason,omitzero"`
	Failover      bool              `json:"failover"`
	Synced        bool              `json:"synced"`
	// Busy is not a column of the view. It says that another session is using the slot.
	Busy bool `json:"busy"`
}

type senderRow struct {
	PID             uint32 `json:"pid"`
	Role            string `json:"usename"`
	ApplicationName string `json:"application_name"`
	Xmin            uint32 `json:"backend_xmin,omitzero"`
	// These columns are shown only to the consumer's own role, and to members of pg_read_all_stats.
	Address netip.Addr `json:"client_addr,omitzero"`
	Port    uint16     `json:"client_port,omitzero"`
	Start   time.Time  `json:"backend_start,omitzero"`
	// These columns are shown only to members of pg_read_all_stats.
	State     string       `json:"state,omitzero"`
	Sent      protocol.LSN `json:"sent_lsn,omitzero"`
	Write     protocol.LSN `json:"write_lsn,omitzero"`
	Flush     protocol.LSN `json:"flush_lsn,omitzero"`
	Replay    protocol.LSN `json:"replay_lsn,omitzero"`
	Priority  *int         `json:"sync_priority,omitzero"`
	SyncState string       `json:"sync_state,omitzero"`
	ReplyTime time.Time    `json:"reply_time,omitzero"`
	// StandIn is not a column of the view. It is the process on the upstream that reports the consumer's positions.
	// That process is not shown, and gives the consumer its sync_priority and sync_state.
	StandIn uint32 `json:"stand_in,omitzero"`
}

// state returns the needed parts of the relay's state as JSON in ASCII, with only what the client may see.
func (o *Overlay) state(ctx context.Context, needs needs, readings map[int]reading) string {
	s := state{Slots: map[protocol.SlotName]slotRow{}, Senders: []senderRow{}, End: o.relay.Cluster.Identity().Flushed}
	s.Readings = readings
	if needs.slots {
		for _, info := range o.relay.Slots.List() {
			if !info.Phase.Tombstone() {
				row := o.slotRow(info)
				row.Busy = row.Busy && !needs.signals // The SQL may end that session first, so the relay judges the call later.
				s.Slots[info.Name] = row
			}
		}
	}
	if needs.senders {
		rights, _ := o.rights.get(ctx) // If the upstream cannot be asked, the role has no rights.
		standIns := o.relay.StandIns.Statuses()
		for _, stream := range o.relay.Slots.Streams() {
			if !stream.Tunnelled && !stream.Client.Ordinary() { // The upstream shows tunnelled streams itself.
				row := o.senderRow(stream, rights.statistics)
				row.StandIn = standIns[stream.Client.ID].PID
				s.Senders = append(s.Senders, row)
			}
		}
	}
	if needs.activity || needs.signals {
		s.Processes = o.processRows(ctx, needs.activity)
	}
	text, _ := json.Marshal(s) // None of these types can fail.
	var ascii strings.Builder
	for _, unit := range utf16.Encode([]rune(string(text))) {
		if unit < 0x80 {
			ascii.WriteByte(byte(unit))
		} else {
			fmt.Fprintf(&ascii, `\u%04x`, unit)
		}
	}
	return ascii.String()
}

func (o *Overlay) slotRow(info slots.Info) slotRow {
	row := slotRow{
		Name: info.Name, Type: "physical", Temporary: info.Temporary, InactiveSince: info.InactiveSince,
		Xmin: info.Horizon.Xmin.XID(), CatalogXmin: info.Horizon.CatalogXmin.XID(), Restart: info.Restart,
	}
	if info.User != nil {
		row.Active, row.ActivePID, row.InactiveSince, row.Busy = true, info.User.PID(), time.Time{}, info.User != o.client
	}
	if logical := info.Logical; logical != nil {
		row.Type, row.Plugin, row.Database = "logical", logical.Plugin.String(), logical.Database
		row.Confirmed, row.Conflicting = info.Shown(), new(false)
		row.TwoPhase, row.TwoPhaseAt = logical.TwoPhaseAt != 0, logical.TwoPhaseSince()
		// No standby has a copy of the slot. A relay downstream needs to know what its consumer has asked for.
		row.Failover = logical.Failover && o.client.IsRelay
	}
	switch {
	case info.Invalidated:
		row.WALStatus, row.Invalidation = "lost", "wal_removed"
	case info.Failure != nil && info.Failure.Code == protocol.ObjectNotInPrerequisiteState:
		row.WALStatus = "lost"
	case info.Shown() != 0:
		row.WALStatus = "reserved"
	}
	return row
}

func (o *Overlay) senderRow(stream slots.Stream, statistics bool) senderRow {
	client := stream.Client
	row := senderRow{PID: client.ID, Role: client.Role, ApplicationName: client.ApplicationName}
	if stream.Slot == "" {
		row.Xmin = stream.Horizon.Xmin.XID()
	}
	if statistics || client.Role == o.client.Role {
		address, _ := netip.ParseAddrPort(client.Address)
		row.Address, row.Port, row.Start = address.Addr(), address.Port(), stream.Since
	}
	if statistics {
		row.State, row.Priority, row.SyncState, row.ReplyTime = "streaming", new(0), "async", stream.LastReply
		row.Sent = stream.Sent
		row.Write, row.Flush, row.Replay = stream.Status.Write, stream.Status.Flush, stream.Status.Apply
	}
	return row
}
