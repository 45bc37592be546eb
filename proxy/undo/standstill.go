package undo

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// A subscriber has standstillPatience to show that it stands where its slot waits, and is asked every standstillPoll.
const standstillPatience, standstillPoll = 3 * time.Second, 50 * time.Millisecond

// subscriptionsQuery gives the database's subscriptions that have a slot of some name. latest_end_lsn is the position
// in the last keepalive that the apply worker has come to, so it has applied all that was sent before.
const subscriptionsQuery = `SELECT s.oid, to_json(s.subpublications),
		(SELECT max(latest_end_lsn) FROM pg_stat_subscription WHERE subid = s.oid AND relid IS NULL)
	FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
	WHERE d.datname = current_database() AND s.subslotname = %s`

// awaitStandstill returns the OID of the subscription whose stream waits right before the first transaction to undo.
//
// A slot's name alone proves nothing: another publisher can have a slot of that name, and a clone of the subscriber
// has its subscription. But only a stream that waits at this gate has keepalives with just that commit's position.
func (s *subscriber) awaitStandstill(ctx context.Context, request Request) (subscription string, _ error) {
	first := request.first()
	for deadline := time.Now().Add(standstillPatience); ; {
		patient := time.Now().Before(deadline)
		rows, err := s.Rows(ctx, subscriptionsQuery, protocol.QuoteText(string(request.Slot)))
		if err != nil {
			return "", err
		}
		rows = slices.DeleteFunc(rows, func(row []string) bool { return !samePublications(row[1], request.Plan) })
		if len(rows) == 0 {
			return "", protocol.Errorf(protocol.UndefinedObject,
				"the database of --from has no subscription with the slot %q and its publications", request.Slot).
				WithHint("Name the subscriber's host and database.")
		}
		waits, err := request.standsBeforeFirst(ctx, patient)
		if err != nil {
			return "", err
		}
		i := slices.IndexFunc(rows, func(row []string) bool { return row[2] == first.CommitLSN.String() })
		switch {
		case waits && i >= 0:
			return rows[i][0], nil
		case !patient:
			return "", protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"the subscription at --from does not stand right before %s", first).
				WithDetail("It is still applying what came before, or it is not the one that streams from this slot.").
				WithHint("walrelay queue stop-before --catch-up returns when the slot's subscriber is there.")
		}
		notify.Pause(ctx, standstillPoll, nil)
	}
}

func samePublications(list string, plan admin.UndoPlan) bool {
	var names []string
	sorted := func(names []string) []string { return slices.Sorted(slices.Values(names)) }
	return json.Unmarshal([]byte(list), &names) == nil && slices.Equal(sorted(names), sorted(plan.Publications))
}

func (r Request) first() admin.Ref {
	return admin.Ref{XID: r.Plan.Transactions[0].XID, CommitLSN: r.Plan.Transactions[0].CommitLSN}
}

// standsBeforeFirst reports whether the slot's stream waits at its gate with the first transaction to undo. If not, it
// fails, unless it is patient and the stream may be about to get there.
func (r Request) standsBeforeFirst(ctx context.Context, patient bool) (bool, error) {
	status, err := r.Relay.Status(ctx)
	if err != nil {
		return false, err
	}
	var slot admin.Slot
	if i := slices.IndexFunc(status.Slots, func(s admin.Slot) bool { return s.Name == r.Slot }); i >= 0 {
		slot = status.Slots[i]
	}
	first, next := r.first(), admin.Ref{}
	if slot.Gate != nil && slot.Gate.Next != nil {
		next = slot.Gate.Next.Ref
	}
	switch {
	case next == first:
		return true, nil
	case max(slot.FlushLSN, slot.ReplayLSN, next.CommitLSN) > first.CommitLSN:
		return false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the subscriber of slot %q is past %s, so it no longer has the old values", r.Slot, first).
			WithHint("Use a slot with a longer delay.")
	case patient && next.CommitLSN == 0:
		return false, nil
	}
	return false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the subscriber of slot %q is not connected and waiting right before %s", r.Slot, first).
		WithHint("Run walrelay queue stop-before %s --lsn %s --catch-up.", r.Slot, first.CommitLSN)
}
