package admin

import (
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Status is a snapshot of a relay. Throughout, an LSN or a transaction ID that is
// not known or not claimed is left out of the JSON.
type Status struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	// Listen is the address that consumers connect to.
	Listen    string     `json:"listen"`
	Upstream  Upstream   `json:"upstream"`
	Spool     Spool      `json:"spool"`
	Oldest    Oldest     `json:"oldest"`
	Feeds     []Feed     `json:"feeds"`
	Slots     []Slot     `json:"slots"`
	Consumers []Consumer `json:"consumers"`
	// Guard is left out without failover.wait_for, and Mirror if the relay is in no pair.
	Guard    *Guard    `json:"guard,omitempty"`
	Standbys []Standby `json:"standbys"`
	Mirror   *Mirror   `json:"mirror,omitempty"`
	// Archive is left out without archive.url, and on a mirror.
	Archive *Archive `json:"archive,omitempty"`
	// DroppedSlots are the dropped slots that can still be restored.
	DroppedSlots []Slot   `json:"dropped_slots"`
	Settings     Settings `json:"settings"`
	// Problems is all that is wrong, failures first.
	Problems []Problem `json:"problems"`
}

// IsMirror reports whether the relay is a mirror that is not promoted.
func (s Status) IsMirror() bool { return s.Mirror != nil && s.Mirror.Role == "mirror" }

// Settings says how the settings in force relate to their files.
type Settings struct {
	// LoadedAt is the time of the relay's start, or of the last reload that succeeded.
	LoadedAt time.Time `json:"loaded_at"`
	// Problem says why the last reload was refused.
	Problem *protocol.Error `json:"problem,omitempty"`
	// PendingRestart has the keys whose new values only a restart applies.
	PendingRestart []string `json:"pending_restart,omitempty"`
	// CertificateExpires is the earliest expiry in the certificate chain that the relay shows to consumers.
	CertificateExpires time.Time `json:"certificate_expires,omitzero"`
}

// Upstream is the state of the WAL connection.
type Upstream struct {
	// State is connecting, streaming, paused (the spool is full) or halted (the upstream's WAL does not continue the
	// spool's, or two hosts are primaries). A relay that takes no WAL says reachable instead of streaming.
	State   string    `json:"state"`
	Since   time.Time `json:"since"`
	Address string    `json:"address"`
	// Unwatched says why the relay would not notice a change of synchronous_standby_names or synchronized_standby_slots.
	Unwatched *protocol.Error `json:"unwatched,omitempty"`
	// Ack is the acknowledgement mode in force: spool or downstream.
	Ack string `json:"ack"`
	// EndLSN is how far the upstream's WAL was last known to reach.
	EndLSN protocol.LSN `json:"end_lsn,omitzero"`
	// Problem says why the relay is not streaming.
	Problem *protocol.Error `json:"problem,omitempty"`
	// Warning says why the upstream may not be keeping what consumers need.
	Warning string `json:"warning,omitempty"`
	// LedgerProblem says why the ledger of the relay's slots cannot be written there.
	LedgerProblem *protocol.Error `json:"ledger_problem,omitempty"`
	// Leftovers are the slots of a lost relay's that are still there after walrelay recover.
	Leftovers []protocol.SlotName `json:"leftovers,omitempty"`
}

// Connected reports whether the relay streams from its upstream, or reaches it if it takes no WAL.
func (u Upstream) Connected() bool { return u.State == "streaming" || u.State == "reachable" }

// Spool describes the durable WAL, which is [StartLSN, EndLSN). The sizes include the feeds, and on a
// first relay the catalog and the ballast.
type Spool struct {
	SystemID protocol.SystemID   `json:"system_id,omitzero,string"`
	Timeline protocol.TimelineID `json:"timeline,omitzero"`
	StartLSN protocol.LSN        `json:"start_lsn,omitzero"`
	EndLSN   protocol.LSN        `json:"end_lsn,omitzero"`
	// CachedLSN is where the spool's own part begins, if the archive has what lies before it.
	CachedLSN    protocol.LSN `json:"cached_lsn,omitzero"`
	SizeBytes    uint64       `json:"size_bytes"`
	MaxSizeBytes uint64       `json:"max_size_bytes"`
	// StartTime is when the WAL at StartLSN was received. It is the oldest time that a recovery or a slot can go back to.
	StartTime time.Time `json:"start_time,omitzero"`
	// FreeBytes is the volume's free space, less the reserve that the relay leaves unused.
	FreeBytes uint64 `json:"free_bytes"`
	// Damage lists the parts that were found unreadable, and have been neither repaired nor trimmed yet.
	Damage []Damage `json:"damage,omitempty"`
}

// Damage is a part of the spool that cannot be read: the positions [StartLSN, EndLSN).
type Damage struct {
	// Feed is left out for WAL.
	Feed     protocol.SlotName `json:"feed,omitempty"`
	StartLSN protocol.LSN      `json:"start_lsn"`
	EndLSN   protocol.LSN      `json:"end_lsn"`
	Cause    string            `json:"cause"`
	// InArchive says that the damage is the archive's, and not the spool's.
	InArchive bool `json:"in_archive,omitzero"`
	// Note says why the last attempt at a repair failed.
	Note string `json:"note,omitempty"`
}

// Oldest has the oldest LSN, xmin and catalog_xmin that any consumer needs. Each holder is a slot's name, or names a
// consumer that has no slot.
type Oldest struct {
	// LSN is the oldest WAL that is needed.
	LSN               protocol.LSN `json:"lsn,omitzero"`
	LSNHolder         string       `json:"lsn_holder,omitempty"`
	Xmin              uint32       `json:"xmin,omitzero"`
	XminHolder        string       `json:"xmin_holder,omitempty"`
	CatalogXmin       uint32       `json:"catalog_xmin,omitzero"`
	CatalogXminHolder string       `json:"catalog_xmin_holder,omitempty"`
	// UpstreamLSN is the oldest WAL that a consumer's slot holds on the upstream, and not in the spool.
	UpstreamLSN       protocol.LSN `json:"upstream_lsn,omitzero"`
	UpstreamLSNHolder string       `json:"upstream_lsn_holder,omitempty"`
}

// Progress is what a consumer has reported. Transaction IDs are as
// pg_replication_slots shows them, without their epoch.
type Progress struct {
	FlushLSN  protocol.LSN `json:"flush_lsn,omitzero"`
	ReplayLSN protocol.LSN `json:"replay_lsn,omitzero"`
	// LagBytes is the distance from FlushLSN to the upstream's last known position, less DelayedBytes. It is zero
	// without a FlushLSN. DelayedBytes is the part that the slot's delay does not let through yet.
	LagBytes     uint64 `json:"lag_bytes"`
	DelayedBytes uint64 `json:"delayed_bytes,omitzero"`
	// Lag is how long a logical slot's oldest unflushed position has been spooled, less its delay. If the feed has
	// stopped short of the upstream, it is at least the time since the feed last got anything.
	Lag         Duration `json:"lag_seconds,omitzero"`
	Xmin        uint32   `json:"xmin,omitzero"`
	CatalogXmin uint32   `json:"catalog_xmin,omitzero"`
}

// SlotState says where a slot lives.
type SlotState string

// The states of a slot.
const (
	// Owned is a slot that only the relay has.
	Owned SlotState = "owned"
	// TakingOver is a slot that is moving into the relay, and whose namesake is still on the upstream.
	TakingOver SlotState = "taking_over"
	// Releasing is a slot on its way back to the upstream, and Released one that has arrived.
	Releasing SlotState = "releasing"
	Released  SlotState = "released"
	// Tunnelled is the upstream's own slot. It is listed once it has been created or streamed from
	// through the relay, for as long as it exists.
	Tunnelled SlotState = "tunnelled"
	// Invalidated is a slot that lost its WAL to spool.max_size.
	Invalidated SlotState = "invalidated"
	// Forked is a slot whose consumer has transactions that a promotion left behind. Its streams are refused.
	Forked SlotState = "diverged"
	// Recovering is a slot from walrelay recover that has no feed yet, or whose consumer has yet to show where it stands.
	Recovering SlotState = "recovering"
	// Held is a slot from walrelay recover whose consumer may lack what only the lost relay had. Its streams are refused.
	Held SlotState = "held"
	// Promoted is a physical slot whose standby became the primary. It keeps no WAL or xmin until it is used again.
	Promoted SlotState = "promoted"
	// Mirrored is a slot on a mirror that is not promoted.
	Mirrored SlotState = "mirrored"
	// Dropped is a slot that can still be restored.
	Dropped SlotState = "dropped"
)

// Slot describes a slot.
type Slot struct {
	Name protocol.SlotName `json:"name"`
	// Type is physical or logical.
	Type     string    `json:"type"`
	State    SlotState `json:"state"`
	Database string    `json:"database,omitempty"`
	// Plugin is set on a logical slot that is served from feeds.
	Plugin string `json:"plugin,omitempty"`
	// TwoPhase says that such a slot is two-phase.
	TwoPhase bool `json:"two_phase,omitempty"`
	// Feed is the feed that serves a logical slot. After a change of publications or options, the slot first drains its
	// earlier feed.
	Feed          protocol.SlotName `json:"feed,omitempty"`
	Temporary     bool              `json:"temporary"`
	Active        bool              `json:"active"`
	InactiveSince time.Time         `json:"inactive_since,omitzero"`
	// Failover says that the consumer of a logical slot has asked for failover, which its feed's slot then has.
	Failover bool `json:"failover,omitempty"`
	Progress
	Room
	// Gate is left out if the slot's gate does nothing.
	Gate   *Gate   `json:"gate,omitempty"`
	Resent *Resent `json:"resent,omitempty"`
	// Parallel is left out unless the slot may be applied with several workers.
	Parallel *Parallel `json:"parallel,omitempty"`
	// Resyncing says that a resync is giving the subscription a new slot, or was interrupted at that. ResyncProblem says
	// why the relay has not resynced it, although its rule asks for that.
	Resyncing     bool            `json:"resyncing,omitempty"`
	ResyncProblem *protocol.Error `json:"resync_problem,omitempty"`
	// DroppedAt and KeptUntil are set on a dropped slot.
	DroppedAt time.Time `json:"dropped_at,omitzero"`
	KeptUntil time.Time `json:"kept_until,omitzero"`
	// Note says why a takeover or a release has not ended, that the slot's feed has failed, or why it is tunnelled.
	Note string `json:"note,omitempty"`
	// OnUpstream is set in a status for a slot that is tunnelled or being taken over.
	OnUpstream *OnUpstream `json:"on_upstream,omitempty"`
}

// OnUpstream describes a consumer's slot that holds WAL on the upstream.
type OnUpstream struct {
	// Reason is a fixed word for why the slot is there, which docs/logical.md lists. Cause is a clause that says the same.
	Reason string `json:"reason"`
	Cause  string `json:"cause"`
	// RestartLSN is where the WAL that the slot holds begins, and HeldBytes is how much that is. Both are zero until the
	// relay has read them.
	RestartLSN  protocol.LSN `json:"restart_lsn,omitzero"`
	HeldBytes   uint64       `json:"held_bytes,omitzero"`
	Invalidated bool         `json:"invalidated,omitzero"`
	// Direct says that a consumer streams from the slot without the relay.
	Direct bool `json:"direct,omitzero"`
}

// The reasons of a slot that is being taken over. OriginalNeeded says that the relay cannot stand in for the original
// yet, and OriginalKept that something else keeps it from dropping the original. OriginalFollowed says that
// synchronized_standby_slots names the slot, and that the consumer's stand-in moves it.
const (
	OriginalFollowed = "original_followed"
	OriginalNeeded   = "original_needed"
	OriginalKept     = "original_kept"
)

// Consumer describes a client that is streaming from the relay.
type Consumer struct {
	// PID is what the client takes for its server's process ID.
	PID             uint32            `json:"pid"`
	ApplicationName string            `json:"application_name"`
	Address         string            `json:"address"`
	Slot            protocol.SlotName `json:"slot,omitempty"`
	Since           time.Time         `json:"since"`
	SentLSN         protocol.LSN      `json:"sent_lsn,omitzero"`
	// Starting says that its stream still waits for a feed with its publications and options.
	Starting bool `json:"starting,omitzero"`
	// Compressed says that the consumer is a relay, and gets its stream compressed.
	Compressed bool `json:"compressed,omitzero"`
	// StandIn is set if the upstream waits for the consumer.
	StandIn *StandIn `json:"stand_in,omitzero"`
	Progress
}

// StandIn is the connection that reports a consumer's positions to the upstream, under the consumer's name.
type StandIn struct {
	// PID is its process on the upstream, or zero while it has none.
	PID uint32 `json:"pid,omitzero"`
	// Slot is the upstream slot that it moves, since synchronized_standby_slots names that.
	Slot protocol.SlotName `json:"slot,omitempty"`
	// CatchingUp says that the consumer does not count yet, since it is far behind.
	CatchingUp bool `json:"catching_up,omitempty"`
	// Problem says why it has no process, or why that cannot move the slot.
	Problem *protocol.Error `json:"problem,omitzero"`
}

// Feed describes a spooled logical stream.
type Feed struct {
	// Name is the name of the feed's upstream slot.
	Name protocol.SlotName `json:"name"`
	// State is one of:
	//   - creating, connecting or streaming;
	//   - paused: the spool is full;
	//   - parked: its slots are far behind, and the upstream keeps their further changes until they make room;
	//   - failed: the feed's consumers get Problem once they have drained it;
	//   - retiring, then retired: it has no upstream slot, and is kept for slots that have gone on to another feed;
	//   - set_aside: it has what another feed had past a timeline fork;
	//   - salvaging, then salvaged;
	//   - mirrored, which a mirror shows instead of creating, connecting, streaming, paused and failed.
	State string `json:"state"`

	Database string `json:"database"`
	Plugin   string `json:"plugin"`
	// Options are those of another plugin than pgoutput that shape the feed, and differ from the plugin's defaults.
	Options map[string]string `json:"options,omitempty"`
	// Publications and the next three fields are pgoutput's.
	Publications []string `json:"publications"`
	Binary       bool     `json:"binary"`
	Messages     bool     `json:"messages"`
	// Origin is any or none.
	Origin   string            `json:"origin"`
	Settings map[string]string `json:"settings,omitempty"`
	// NoFailover says that the feed does not wait for synchronized_standby_slots, and that no standby copies its slot.
	NoFailover bool `json:"no_failover,omitempty"`
	// TwoPhase says that the feed has each prepared transaction at its PREPARE.
	TwoPhase bool `json:"two_phase,omitempty"`

	// Shares are set if the feed serves several keys. The fields above then say what it asks of the upstream for them all.
	Shares []Share `json:"shares,omitempty"`
	// Apart says why its slots are not on another feed of its database.
	Apart *Apart `json:"apart,omitempty"`

	// The feed has the transactions that committed in [StartLSN, EndLSN).
	StartLSN protocol.LSN `json:"start_lsn,omitzero"`
	EndLSN   protocol.LSN `json:"end_lsn,omitzero"`
	// With an archive, the spool has the feed from CachedLSN on, and the archive has it up to ArchivedLSN.
	CachedLSN   protocol.LSN        `json:"cached_lsn,omitzero"`
	ArchivedLSN protocol.LSN        `json:"archived_lsn,omitzero"`
	SizeBytes   uint64              `json:"size_bytes"`
	Slots       []protocol.SlotName `json:"slots"`
	// StartTime is when the feed received what it has at StartLSN. It is left out if the feed is empty.
	StartTime time.Time `json:"start_time,omitzero"`
	// UpstreamLSN is how far a parked feed has seen the upstream go on without it.
	UpstreamLSN protocol.LSN `json:"upstream_lsn,omitzero"`
	// KeptUntil is set on a feed that outlives its last slot, which Note explains.
	KeptUntil time.Time `json:"kept_until,omitzero"`
	Note      string    `json:"note,omitempty"`
	// Unmoved says why the relay cannot move the feed's upstream slot while commits wait for synchronous standbys.
	Unmoved *protocol.Error `json:"unmoved,omitempty"`

	Problem *protocol.Error `json:"problem,omitempty"`
	// Warning is the last warning that the upstream sent on the feed's stream.
	Warning string `json:"warning,omitempty"`
}

// Share is what a feed has for one key.
type Share struct {
	Publications []string `json:"publications"`
	Messages     bool     `json:"messages"`
	// Origin is any or none.
	Origin   string            `json:"origin"`
	Settings map[string]string `json:"settings,omitempty"`
	// Slots are those that go on from it.
	Slots    []protocol.SlotName `json:"slots"`
	StartLSN protocol.LSN        `json:"start_lsn,omitzero"`
	// EndLSN is set once it has ended, for the reason in Ended. It is listed until its slots have a feed of their own, and
	// Problem says why they have none.
	EndLSN  protocol.LSN    `json:"end_lsn,omitzero"`
	Ended   *Apart          `json:"ended,omitempty"`
	Problem *protocol.Error `json:"problem,omitempty"`
}

// Apart says why a key is decoded apart from the others of its database. docs/sharing.md lists the reasons.
type Apart struct {
	Reason string `json:"reason"`
	Cause  string `json:"cause"`
}

// Content names what a feed has: its publications, or its plugin in parentheses if that has none.
func (f Feed) Content(separator string) string {
	if len(f.Publications) == 0 {
		return "(" + f.Plugin + ")"
	}
	return strings.Join(f.Publications, separator)
}
