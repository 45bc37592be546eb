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

// NewSlot describes a slot to be created. The zero value is a physical slot that reserves WAL from the spool's end on.
type NewSlot struct {
	// Database and Publications make the slot logical. The relay must already have a feed of those publications.
	Database     string   `json:"database,omitempty"`
	Publications []string `json:"publications,omitempty"`
	// Feed also makes the slot logical. It can choose among feeds that differ only in their options.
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

// PurgeSlot drops an inactive slot and keeps nothing for a restore. It also works on a slot that is dropped already.
func (c *Client) PurgeSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.DropSlotPath, name, true)
}

// RestoreSlot undoes a drop. If several slots of that name were dropped, at must be the position of the one to restore.
// Otherwise it may be zero.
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

// SetDelay gives a logical slot a delay of its own. With nil, the delay of the slot's [[slot]] rule applies again.
func (c *Client) SetDelay(ctx context.Context, slot protocol.SlotName, delay *Duration) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.SetDelayPath, slot, delay)
}

// Pause stops a logical slot before its next transaction.
func (c *Client) Pause(ctx context.Context, slot protocol.SlotName) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.PausePath, slot, adminsock.None{})
}

// Resume lifts the first of these that a slot has: a pause, a hold, a stop point.
func (c *Client) Resume(ctx context.Context, slot protocol.SlotName) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.ResumePath, slot, adminsock.None{})
}

// StopBefore replaces a slot's stop point.
func (c *Client) StopBefore(ctx context.Context, slot protocol.SlotName, stop StopRequest) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.StopBeforePath, slot, stop)
}

// Step lets through the next transaction that is not skipped. It is refused if expected selects another transaction.
func (c *Client) Step(ctx context.Context, slot protocol.SlotName, expected Selector) (Outcome, error) {
	return call[Outcome](ctx, c, adminsock.StepPath, slot, expected)
}

// Skip has a slot leave out transactions, or parts of them. It makes all the requested skips, or none.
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

// Find describes the selected transaction. It also finds one that the consumer has applied, if the spool still has it.
func (c *Client) Find(ctx context.Context, slot protocol.SlotName, selector Selector) (Found, error) {
	return call[Found](ctx, c, adminsock.FindPath, slot, selector)
}

// Rows streams a transaction's changes. An error comes last.
func (c *Client) Rows(ctx context.Context, slot protocol.SlotName, rows RowsRequest) iter.Seq2[Row, error] {
	return stream[Row](ctx, c, adminsock.RowsPath, slot, rows)
}

// Audit streams the audit log, oldest entry first. An empty slot or a zero time does not filter. An error comes last.
func (c *Client) Audit(ctx context.Context, slot protocol.SlotName, since time.Time) iter.Seq2[AuditEntry, error] {
	return stream[AuditEntry](ctx, c, adminsock.AuditPath, slot, since)
}

// FailoverReady reports whether promoting a standby now would lose anything. candidate is the host or address of one
// standby, or empty for every standby.
func (c *Client) FailoverReady(ctx context.Context, candidate string) (Readiness, error) {
	return call[Readiness](ctx, c, adminsock.ReadyPath, "", candidate)
}

// PromoteMirror has a mirror take the first relay's place. The mirror begins to serve a moment after this returns.
// Without force, the promotion is refused while the first relay answers, or if the mirror has never caught up.
func (c *Client) PromoteMirror(ctx context.Context, force bool) (Mirror, error) {
	return call[Mirror](ctx, c, adminsock.PromotePath, "", force)
}
