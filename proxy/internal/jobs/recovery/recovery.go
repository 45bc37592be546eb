// Package recovery starts over from what a lost relay has left on the upstream. docs/mechanisms.md has the method.
//
// Survey only reads. Begin fills an unused data directory, and gives up nothing on the upstream that a consumer needs,
// so it can be repeated with another. The relay that then runs there has a Finisher do the rest.
package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/ledger"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// A killed relay's walsenders have ended within idlePatience, unless their connections are still open.
	idlePatience, idlePoll = 3 * time.Second, 50 * time.Millisecond
	// maxReplaced is how many lost relays a ledger keeps from running again.
	maxReplaced = 16
)

// Recovery is the upstream as a lost relay has left it.
type Recovery struct {
	settings *config.Config
	dialer   *upstream.Dialer

	// all are the upstream's slots, and left those of them that have the relay's names.
	all, left upstream.ServerSlots
	// ledger is empty if there is none, but for the entries of the slots that the operator has named.
	ledger   ledger.Ledger
	remains  feedback.Remains
	systemID protocol.SystemID
	// promoted is the slot that the upstream had as a standby, if it was promoted after the ledger was written.
	promoted protocol.SlotName
	// horizon has the xmins of the relay's slot for WAL.
	horizon protocol.Horizon
	// source and begin say what WAL the spool is to have. They are zero for a relay that takes none.
	source wal.Source
	begin  protocol.LSN
}

// Survey reads what is left.
func Survey(
	ctx context.Context, settings *config.Config, dialer *upstream.Dialer, request admin.RecoverRequest,
) (*Recovery, error) {
	r := &Recovery{settings: settings, dialer: dialer}
	conn, err := r.dialForSQL(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer conn.Anchor()()
	if err := r.awaitIdle(ctx, conn); err != nil {
		return nil, err
	}
	identity, err := conn.Identify()
	if err != nil {
		return nil, err
	}
	r.systemID = identity.SystemID
	r.remains = feedback.Remains{Feeds: map[feedback.FeedID]feedback.ServerSlot{}, End: identity.Flushed}
	for name, slot := range r.left {
		if id, is := dialer.FeedOf(name); is {
			r.remains.Feeds[id] = slot
		}
	}
	if r.remains.History, err = conn.History(identity.Timeline); err != nil {
		return nil, err
	}
	if r.horizon, err = conn.HorizonOf(r.left[dialer.Name()]); err != nil {
		return nil, err
	}
	if err := r.readLedger(conn, request.Slots); err != nil {
		return nil, err
	}
	if err := r.notePromotion(conn); err != nil {
		return nil, err
	}
	if request.Guarded {
		if err := r.trustGuard(); err != nil {
			return nil, err
		}
	}
	if !settings.Upstream.Physical {
		return r, nil
	}
	return r, r.surveyWAL(ctx)
}

// notePromotion finds out which standby the upstream was, if the ledger is from before its promotion.
func (r *Recovery) notePromotion(conn *upstream.Conn) error {
	history := r.remains.History
	if !conn.Primary() || len(history) < 2 || history[len(history)-2].ID != r.remains.Written {
		return nil
	}
	slot, err := conn.Show(upstream.OwnSlotSetting)
	r.promoted = protocol.SlotName(slot)
	return err
}

// trustGuard takes the operator's word that the guard waited for the promoted standby, unless the facts are against it.
// The ledger alone cannot prove that: a standby that is behind lacks the one which says that it was given up.
func (r *Recovery) trustGuard() error {
	var doubt string
	switch {
	case r.promoted == "":
		doubt = "the primary was not promoted just once since the ledger was written, or has no primary_slot_name"
	case !slices.Contains(r.ledger.Awaited, r.promoted):
		doubt = fmt.Sprintf("by the ledger, the guard did not wait for the slot %q", r.promoted)
	case !slices.Contains(feedback.Guard{}.Awaited(r.settings.Failover), r.promoted):
		doubt = fmt.Sprintf("by failover.wait_for, the guard did not wait for the slot %q", r.promoted)
	default:
		r.remains.Guarded = true
		return nil
	}
	return protocol.Errorf(protocol.InvalidParameterValue, "--guarded does not apply: %s", doubt).WithHint("Leave it out.")
}

func (r *Recovery) dialForSQL(ctx context.Context) (conn *upstream.Conn, err error) {
	for _, database := range ledger.Databases(r.dialer) {
		conn, err = r.dialer.To(upstream.Target{Mode: upstream.Logical, Database: database}).Dial(ctx, upstream.ForControl)
		if !ledger.RefusesDatabase(err) {
			return conn, err
		}
	}
	return nil, protocol.Describe(err).
		WithHint("A recovery needs SQL. Give upstream.conninfo a dbname that the relay's role may connect to.")
}

// awaitIdle reads the upstream's slots, and fails if one of the relay's stays in use.
func (r *Recovery) awaitIdle(ctx context.Context, conn *upstream.Conn) (err error) {
	for began := time.Now(); ; {
		if r.all, err = conn.Slots(); err != nil {
			return err
		}
		r.left = maps.Clone(r.all)
		maps.DeleteFunc(r.left, func(name protocol.SlotName, _ feedback.ServerSlot) bool { return !r.dialer.Owns(name) })
		names := slices.Sorted(maps.Keys(r.left))
		i := slices.IndexFunc(names, func(name protocol.SlotName) bool { return r.left[name].Active })
		if i < 0 {
			return nil
		}
		if time.Since(began) > idlePatience || !notify.Pause(ctx, idlePoll, nil) {
			return protocol.Errorf(protocol.ObjectInUse,
				"replication slot %q is in use on the upstream, so the relay may be alive", names[i]).
				WithHint("If it is not, wait for wal_sender_timeout, or run there: "+
					"SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name ~ '%s';",
					r.dialer.OwnSlots())
		}
	}
}

// readLedger reads the ledger, and adds the named slots that it lacks.
func (r *Recovery) readLedger(conn *upstream.Conn, named []admin.NamedSlot) error {
	if r.settings.Upstream.Ledger {
		text, err := conn.ReadLedger()
		if err != nil {
			return err
		}
		found, err := ledger.Decode(text)
		if err != nil {
			return protocol.Describe(err).WithHint("To do without it, add --upstream-ledger false, and name the slots.")
		}
		if found != nil {
			r.ledger, r.remains.Written = *found, found.Timeline
		}
	}
	switch {
	case r.remains.Written != 0:
	case len(r.left) == 0:
		return protocol.Errorf(protocol.UndefinedObject, "the upstream has nothing of a relay named %q", r.dialer.Name()).
			WithHint("Give the lost relay's name and role. For a new relay, just use walrelay run.")
	case len(named) == 0:
		return protocol.Errorf(protocol.UndefinedObject,
			"the upstream has no ledger of the relay's slots for the role %q", r.dialer.Role()).
			WithHint("Name each slot, as --slot DATABASE/NAME for a logical one and --slot NAME for a physical one.")
	}
	for _, slot := range named {
		if r.dialer.Owns(slot.Name) {
			return protocol.Errorf(protocol.InvalidParameterValue, "%q is the name of one of the relay's own slots", slot.Name).
				WithHint("Name the slots that its consumers ask for.")
		}
		if !slices.ContainsFunc(r.ledger.Entries, func(e feedback.LedgerEntry) bool { return e.Name == slot.Name }) {
			r.ledger.Entries = append(r.ledger.Entries,
				feedback.LedgerEntry{Name: slot.Name, Database: slot.Database, Named: true})
		}
	}
	return nil
}

// Begin fills an unused spool, and returns what becomes of each slot.
func (r *Recovery) Begin(ctx context.Context, store *spool.Spool, by audit.Actor) (admin.Recovery, error) {
	if err := CheckUnused(store); err != nil {
		return admin.Recovery{}, err
	}
	if err := r.holdWAL(ctx); err != nil {
		return admin.Recovery{}, err
	}
	state, report := r.plan()
	role, err := store.Catalog().Role()
	if err != nil {
		return admin.Recovery{}, err
	}
	if r.generation() != 0 { // A start that was refused may have chosen a lineage, and named the archive's holder by it.
		role.State, role.Lineage, role.Generation = feedback.RoleSingle, cmp.Or(role.Lineage, rand.Uint64()|1), r.generation()
		state.Role = &role
	}
	for _, slot := range report.Slots {
		state.Audit = append(state.Audit, by.Entry(slot.Name, audit.Recover, "made the slot anew: %s", slot.Note))
	}
	if err := store.Catalog().PutRecovered(state); err != nil || !r.settings.Upstream.Physical {
		return report, err
	}
	return report, store.WAL().Begin(r.source, r.begin)
}

// generation returns the new relay's. If the lost one left a fence, that is past its own and that of its mirror after a
// promotion. Either of them could otherwise come back, and leave a fence that ends the new relay.
func (r *Recovery) generation() (generation uint32) {
	for name := range r.left {
		if kind, number := r.dialer.ParseOwn(name); kind == upstream.OwnFence {
			generation = max(generation, number+2)
		}
	}
	return generation
}

// Preview returns what Begin would.
func (r *Recovery) Preview() admin.Recovery {
	_, report := r.plan()
	report.DryRun = true
	return report
}

// CheckUnused refuses a spool that has been a relay's or a mirror's.
func CheckUnused(store *spool.Spool) error {
	record, recordErr := store.Catalog().Upstream()
	role, roleErr := store.Catalog().Role()
	archived, archivedErr := store.Catalog().Archive()
	err := errors.Join(recordErr, roleErr, archivedErr)
	if err == nil && (record.Slot != "" || role.State.Mirror() || archived.Restoring || store.WAL().View().Started()) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the data directory has a relay's data").
			WithHint("Use walrelay run for that. To give it up and start over, move it away first.")
	}
	return err
}

// firstState returns the records that do not depend on the slots.
func (r *Recovery) firstState() catalog.Recovered {
	state := catalog.Recovered{Upstream: catalog.Upstream{Slot: r.dialer.Name()}, LastFeed: r.ledger.LastFeed}
	if !r.settings.Upstream.Physical {
		state.Upstream.SystemID, state.Upstream.Timeline = r.systemID, r.remains.History.Tip()
	}
	state.Ledger.Leftovers = slices.Sorted(maps.Keys(r.remains.Feeds))
	state.LastFeed = slices.Max(append([]feedback.FeedID{state.LastFeed}, state.Ledger.Leftovers...))
	if r.remains.Written != 0 {
		replaced := append(slices.Clone(r.ledger.Replaces), r.ledger.Lineage)
		state.Ledger.Written, state.Ledger.Replaces = true, replaced[max(len(replaced)-maxReplaced, 0):]
	}
	return state
}
