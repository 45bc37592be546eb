package overlay

import (
	"context"
	"net/netip"
	"time"

	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// Processes are the relay's replication sessions, each of which stands for a walsender.
type Processes interface {
	List() []Process
	Find(pid uint32) (_ Process, found bool)
	// Terminate ends a session on behalf of a client, and waits until the session has let go of its slots.
	Terminate(ctx context.Context, pid uint32, by *slots.Client)
	// Cancel interrupts a session's command, if it has one.
	Cancel(ctx context.Context, pid uint32)
}

// Process describes a replication session.
type Process struct {
	Client *slots.Client
	// Database is empty for physical replication.
	Database string
	Start    time.Time
	// Command is the last replication command, in ASCII. It began at CommandStart, and is still running if Active is set.
	Command                   string
	CommandStart, StateChange time.Time
	Active                    bool
}

// activityView is the common table expression that takes the place of pg_stat_activity.
var activityView = qualify(`, {activity} AS (SELECT s.* FROM pg_catalog.pg_stat_activity s WHERE NOT EXISTS (` +
	`SELECT FROM {state}, jsonb_each(j -> 'processes') e WHERE s.pid::text = (e.value ->> 'stand_in')) ` +
	`UNION ALL SELECT s.* FROM {state}, jsonb_each(j -> 'processes') e, ` +
	`jsonb_populate_record(NULL::pg_catalog.pg_stat_activity, e.value || jsonb_build_object(` +
	`'usesysid', (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = (e.value ->> 'usename')), ` +
	`'datid', (SELECT oid FROM pg_catalog.pg_database WHERE datname = (e.value ->> 'datname')))) s ` +
	`WHERE (e.value ->> 'listed')::bool)`)

type processRow struct {
	PID             uint32 `json:"pid"`
	Role            string `json:"usename"`
	Database        string `json:"datname,omitzero"`
	ApplicationName string `json:"application_name"`
	Xmin            uint32 `json:"backend_xmin,omitzero"`
	// These columns are shown only to the session's own role, and to members of pg_read_all_stats.
	Address     netip.Addr `json:"client_addr,omitzero"`
	Port        uint16     `json:"client_port,omitzero"`
	Start       time.Time  `json:"backend_start,omitzero"`
	QueryStart  time.Time  `json:"query_start,omitzero"`
	StateChange time.Time  `json:"state_change,omitzero"`
	State       string     `json:"state,omitzero"`
	Query       string     `json:"query"`
	Type        string     `json:"backend_type,omitzero"`
	// Listed and StandIn are not columns of the view. A session is not listed while its stream is tunnelled, since
	// the upstream lists the walsender. Nor is it listed to itself: it knows its own row by pg_backend_pid, which is
	// that of its upstream session. StandIn is as in senderRow.
	Listed  bool   `json:"listed"`
	StandIn uint32 `json:"stand_in,omitzero"`
}

// processRows describes the relay's replication sessions by their process IDs. Without details it has only what a call
// of a signal function needs.
func (o *Overlay) processRows(ctx context.Context, details bool) map[uint32]processRow {
	rows, processes := map[uint32]processRow{}, o.relay.Processes.List()
	for _, p := range processes {
		rows[p.Client.ID] = processRow{PID: p.Client.ID, Role: p.Client.Role}
	}
	if !details || len(processes) == 0 {
		return rows
	}
	rights, _ := o.rights.get(ctx) // If the upstream cannot be asked, the role has no rights.
	standIns, xmins, tunnelled := o.relay.StandIns.Statuses(), map[*slots.Client]uint32{}, map[*slots.Client]bool{}
	for _, stream := range o.relay.Slots.Streams() {
		tunnelled[stream.Client] = stream.Tunnelled
		if stream.Slot == "" {
			xmins[stream.Client] = stream.Horizon.Xmin.XID()
		}
	}
	for _, p := range processes {
		client := p.Client
		row := processRow{
			PID: client.ID, Role: client.Role, Database: p.Database, ApplicationName: client.ApplicationName,
			Xmin: xmins[client], Query: "<insufficient privilege>",
			Listed: !tunnelled[client] && client != o.client, StandIn: standIns[client.ID].PID,
		}
		if rights.statistics || client.Role == o.client.Role {
			address, _ := netip.ParseAddrPort(client.Address)
			row.Address, row.Port, row.Type, row.State = address.Addr(), address.Port(), "walsender", "idle"
			row.Start, row.QueryStart, row.StateChange, row.Query = p.Start, p.CommandStart, p.StateChange, p.Command
			if p.Active {
				row.State = "active"
			}
		}
		rows[client.ID] = row
	}
	return rows
}
