package admin

import (
	"context"
	"iter"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

// Status returns a snapshot of the relay.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, adminsock.StatusPath, "", adminsock.None{})
}

// NewSlot describes a slot to be created. The zero one is physical, and reserves WAL from the spool's end on.
type NewSlot struct {
	// Database and Publications make it logical. The relay must have a feed of them.
	Database     string   `json:"database,omitempty"`
	Publications []string `json:"publications,omitempty"`
	// Feed makes it logical too, and chooses among feeds that differ only in their options.
	Feed protocol.SlotName `json:"feed,omitempty"`
	At   Point             `json:"at,omitzero"`
}

// CreateSlot makes a permanent slot.
func (c *Client) CreateSlot(ctx context.Context, name protocol.SlotName, slot NewSlot) (Slot, error) {
	return call[Slot](ctx, c, adminsock.CreateSlotPath, name, slot)
}

// DropSlot drops an inactive slot, and returns it as it was.
func (c *Client) DropSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.DropSlotPath, name, false)
}

// PurgeSlot is DropSlot for good. It also gives up a slot that was dropped before.
func (c *Client) PurgeSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.DropSlotPath, name, true)
}

// RestoreSlot undoes a drop. If several slots of that name were dropped, at is the position of one; otherwise it may be zero.
func (c *Client) RestoreSlot(ctx context.Context, name protocol.SlotName, at protocol.LSN) (Slot, error) {
	return call[Slot](ctx, c, adminsock.RestoreSlotPath, name, at)
}

// RewindSlot moves an inactive slot back.
func (c *Client) RewindSlot(ctx context.Context, name protocol.SlotName, to Point) (Slot, error) {
	return call[Slot](ctx, c, adminsock.RewindSlotPath, name, to)
}

// ReleaseSlot begins to put a slot back on the upstream. Call it again until the
// slot's state is Released; the relay carries on either way.
func (c *Client) ReleaseSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.ReleaseSlotPath, name, adminsock.None{})
}

// DropFeed drops a feed that no slot needs, and returns it as it was.
func (c *Client) DropFeed(ctx context.Context, name protocol.SlotName) (Feed, error) {
	return call[Feed](ctx, c, adminsock.DropFeedPath, name, adminsock.None{})
}

// SetDelay gives a logical slot a delay of its own, or with nil that of its [[slot]] rule again.
func (c *Client) SetDelay(ctx context.Context, slot protocol.SlotName, delay *Duration) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.SetDelayPath, slot, delay)
}

// Pause stops a logical slot before its next transaction.
func (c *Client) Pause(ctx context.Context, slot protocol.SlotName) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.PausePath, slot, adminsock.None{})
}

// Resume lifts a pause, or else a hold, or else a stop point.
func (c *Client) Resume(ctx context.Context, slot protocol.SlotName) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.ResumePath, slot, adminsock.None{})
}

// StopBefore replaces a slot's stop point.
func (c *Client) StopBefore(ctx context.Context, slot protocol.SlotName, stop StopRequest) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.StopBeforePath, slot, stop)
}

// Step lets the next transaction through that is not skipped. If the selector names another, it is refused.
func (c *Client) Step(ctx context.Context, slot protocol.SlotName, expected Selector) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.StepPath, slot, expected)
}

// Skip has a slot leave out transactions or parts of them: all that are asked for, or none.
func (c *Client) Skip(ctx context.Context, slot protocol.SlotName, skip SkipRequest) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.SkipPath, slot, skip)
}

// Unskip takes skips back.
func (c *Client) Unskip(ctx context.Context, slot protocol.SlotName, skip SkipRequest) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.UnskipPath, slot, skip)
}

// Queue streams a slot's pending transactions, in commit order. An error comes last.
func (c *Client) Queue(ctx context.Context, slot protocol.SlotName, filter Filter) iter.Seq2[Transaction, error] {
	return stream[Transaction](ctx, c, adminsock.QueuePath, slot, filter)
}

// Find returns one transaction, which may be an applied one that is still spooled.
func (c *Client) Find(ctx context.Context, slot protocol.SlotName, selector Selector) (Found, error) {
	return call[Found](ctx, c, adminsock.FindPath, slot, selector)
}

// Rows streams a transaction's changes. An error comes last.
func (c *Client) Rows(ctx context.Context, slot protocol.SlotName, rows RowsRequest) iter.Seq2[Row, error] {
	return stream[Row](ctx, c, adminsock.RowsPath, slot, rows)
}

// Audit streams the audit log, oldest first. The slot and the time may be zero. An error comes last.
func (c *Client) Audit(ctx context.Context, slot protocol.SlotName, since time.Time) iter.Seq2[AuditEntry, error] {
	return stream[AuditEntry](ctx, c, adminsock.AuditPath, slot, since)
}

// FailoverReady says whether a promotion now would lose anything: that of each candidate, or of the one at a host or address.
func (c *Client) FailoverReady(ctx context.Context, candidate string) (Readiness, error) {
	return call[Readiness](ctx, c, adminsock.ReadyPath, "", candidate)
}

// PromoteMirror has a mirror take the first relay's place, which takes a moment after it
// returns. Without force it is refused while the first answers, or if the mirror has never caught up.
func (c *Client) PromoteMirror(ctx context.Context, force bool) (Mirror, error) {
	return call[Mirror](ctx, c, adminsock.PromotePath, "", force)
}
