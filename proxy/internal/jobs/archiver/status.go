package archiver

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Status describes the archive. It returns nil for a relay that has none.
func (a *Archiver) Status() *admin.Archive {
	if !a.Enabled() {
		return nil
	}
	status := &admin.Archive{
		URL: a.Settings.URL.String(), Requests: a.store.Requests(), Damage: a.damage(),
	}
	var ends map[feedback.FeedID]protocol.LSN
	if m := a.reader.Manifest(); m != nil && m.Point != nil {
		ends = m.Point.Ends
		status.SizeBytes, status.RestoreTime, status.EndLSN = m.Size(), m.Point.Time, ends[0]
		if spans := m.Logs[0].Index.Spans(); len(spans) > 1 && spans[0].To < m.WAL.Abandoned {
			status.WholeFromLSN = m.WAL.Abandoned
		}
	}
	writing, reading := a.Failure(), a.reader.Failure(stallAfter)
	a.mu.Lock()
	defer a.mu.Unlock()
	status.BehindSince = a.behindSince
	if failure := cmp.Or(writing, reading, a.uncollected); failure != nil {
		status.Problem = describe(failure)
	}
	for _, id := range slices.Sorted(maps.Keys(a.slots)) {
		s := a.slots[id]
		slot := admin.ArchiveSlot{Name: a.Dialer.ArchiveSlot(id), LSN: s.position, Lost: s.lostUntil > ends[id]}
		if s.failure != nil && s.covers == 0 {
			slot.Problem = protocol.Describe(s.failure)
		}
		status.Slots = append(status.Slots, slot)
	}
	return status
}

// describe words a failure. What the store says goes into the detail, since it changes with each request.
func describe(failure error) *protocol.Error {
	if own, is := errors.AsType[*protocol.Error](failure); is {
		return own
	}
	return protocol.Errorf(protocol.ConnectionFailure, "its store fails").WithDetail("%v", failure)
}

// noteCollection takes in the outcome of a deletion of objects.
func (a *Archiver) noteCollection(ctx context.Context, err error) {
	if ctx.Err() == nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.uncollected = err
	}
}

// damage describes the parts of the archive that were found damaged.
func (a *Archiver) damage() (described []admin.Damage) {
	for _, d := range a.reader.Damage() {
		one := admin.Damage{StartLSN: d.From, EndLSN: d.To, Cause: d.Cause, InArchive: true}
		if d.Log != 0 {
			record, _ := a.Spool.Catalog().Upstream() // Without it the feed's name only lacks its prefix.
			one.Feed = record.Slot + protocol.SlotName(upstream.ForFeed(d.Log))
		}
		described = append(described, one)
	}
	return described
}
