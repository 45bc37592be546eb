package control

import (
	"context"
	"fmt"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/spool/catalog"
)

// setQuota changes a slot's share of the spool.
func (s *Server) setQuota(ctx context.Context, c command[admin.QuotaChange]) (admin.Outcome, error) {
	var done string
	ctx, receipt := commit.WithReceipt(ctx)
	err := s.Slots.Update(ctx, commit.Mirrored, func(tx *slots.Tx) (err error) {
		d := tx.Slot(c.name)
		switch {
		case d.Phase == feedback.SlotAbsent, d.Phase.Tombstone() && d.Phase != feedback.SlotUpstream:
			return slots.NotInRelay(c.name).WithHint("For a slot that is yet to come, write a [[slot]] rule.")
		case d.Invalidated:
			return slots.Invalidated(c.name)
		}
		before := s.Slots.QuotaOf(d.Slot)
		if d.Quota, err = changeQuota(d.Quota, c.args); err != nil {
			return protocol.Errorf(protocol.InvalidParameterValue, "%v", err)
		}
		done = fmt.Sprintf("set %s; it had %s", quotaText(s.Slots.QuotaOf(d.Slot)), quotaText(before))
		tx.Audit(c.actor.Entry(c.name, audit.Set, "%s", done))
		return nil
	})
	if err != nil {
		return admin.Outcome{}, err
	}
	s.Ledger.Await(ctx)
	outcome := admin.Outcome{Slot: s.slotNamed(c.name), Done: []string{done}}
	if warning := receipt.Warning(); warning != "" {
		outcome.Warnings = append(outcome.Warnings, warning)
	}
	return outcome, nil
}

func changeQuota(own feedback.OwnQuota, change admin.QuotaChange) (_ feedback.OwnQuota, err error) {
	switch change.MaxSize {
	case "":
	case admin.Default:
		own.MaxSize, own.HasMaxSize = 0, false
	default:
		own.HasMaxSize = true
		if own.MaxSize, err = config.ParseSlotSize(change.MaxSize); err != nil {
			return own, err
		}
	}
	switch change.WhenFull {
	case "":
	case admin.Default:
		own.WhenFull = ""
	default:
		own.WhenFull, err = config.ParseWhenFull(change.WhenFull)
	}
	return own, err
}

func quotaText(quota feedback.Quota) string {
	size := "none"
	if quota.MaxSize != 0 {
		size = units.FormatSize(quota.MaxSize)
	}
	return fmt.Sprintf("max_size %s and when_full %s", size, quota.WhenFull)
}

// room describes how a slot fits into the spool.
func (s *Server) room(slot catalog.Slot) admin.Room {
	quota := s.Slots.QuotaOf(slot)
	room := admin.Room{MaxSizeBytes: quota.MaxSize, WhenFull: string(quota.WhenFull)}
	var log feedback.FeedID
	switch {
	case slot.Parking.Lost():
		room.Parked = &admin.Parked{FromLSN: slot.Parking.Until}
	case slot.Parking.Set():
		room.Parked = &admin.Parked{UpstreamSlot: s.Dialer.ParkingSlot(slot.Parking.ID), FromLSN: slot.Parking.Until}
	case slot.Fed():
		log = slot.Logical.Feed
		if feed := s.Feeds.Get(log); feed != nil && feed.Record().Parked && feed.Healthy() {
			_, end := feed.Range()
			room.Parked = &admin.Parked{UpstreamSlot: feed.Slot, FromLSN: end}
		}
	}
	if obstacle := s.Overflow.Obstacle(log); slices.Contains(obstacle.Slots, slot.Name) {
		room.Obstacle = obstacle.Cause
	}
	return room
}
