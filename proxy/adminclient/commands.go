package adminclient

import (
	"context"
	"iter"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

// Status returns a snapshot of the relay.
func (c *Client) Status(ctx context.Context) (admin.Status, error) {
	return call[admin.Status](ctx, c, adminsock.StatusPath, "", adminsock.None{})
}

// CreateSlot makes a permanent slot.
func (c *Client) CreateSlot(ctx context.Context, name protocol.SlotName, slot admin.NewSlot) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.CreateSlotPath, name, slot)
}

// DropSlot drops an inactive slot, and returns it as it was.
func (c *Client) DropSlot(ctx context.Context, name protocol.SlotName) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.DropSlotPath, name, false)
}

// PurgeSlot drops an inactive slot and keeps nothing for a restore. It also works on a slot that is dropped already.
func (c *Client) PurgeSlot(ctx context.Context, name protocol.SlotName) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.DropSlotPath, name, true)
}

// RestoreSlot undoes a drop. If several slots of that name were dropped, at must be the position of the one to restore.
// Otherwise it may be zero.
func (c *Client) RestoreSlot(ctx context.Context, name protocol.SlotName, at protocol.LSN) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.RestoreSlotPath, name, at)
}

// RewindSlot moves an inactive slot back.
func (c *Client) RewindSlot(ctx context.Context, name protocol.SlotName, to admin.Point) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.RewindSlotPath, name, to)
}

// AdoptSlot takes over a slot of the upstream's whose consumer is away. The slot's state is TakingOver until the relay
// has dropped the original.
func (c *Client) AdoptSlot(ctx context.Context, name protocol.SlotName, adoption admin.Adoption) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.AdoptSlotPath, name, adoption)
}

// ReleaseSlot begins to put a slot back on the upstream. Call it again until the
// slot's state is Released; the relay carries on either way.
func (c *Client) ReleaseSlot(ctx context.Context, name protocol.SlotName) (admin.Slot, error) {
	return call[admin.Slot](ctx, c, adminsock.ReleaseSlotPath, name, adminsock.None{})
}

// DropFeed drops a feed that no slot needs, and returns it as it was.
func (c *Client) DropFeed(ctx context.Context, name protocol.SlotName) (admin.Feed, error) {
	return call[admin.Feed](ctx, c, adminsock.DropFeedPath, name, adminsock.None{})
}

// SetQuota changes a slot's share of the spool.
func (c *Client) SetQuota(
	ctx context.Context, slot protocol.SlotName, change admin.QuotaChange,
) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.SetQuotaPath, slot, change)
}

// SetParallel sets with how many workers a logical slot's subscriber may apply a backlog: a number, or admin.Default.
func (c *Client) SetParallel(ctx context.Context, slot protocol.SlotName, workers string) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.SetParallelPath, slot, workers)
}

// SetDelay gives a logical slot a delay of its own. With nil, the delay of the slot's [[slot]] rule applies again.
func (c *Client) SetDelay(ctx context.Context, slot protocol.SlotName, delay *admin.Duration) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.SetDelayPath, slot, delay)
}

// Pause stops a logical slot before its next transaction.
func (c *Client) Pause(ctx context.Context, slot protocol.SlotName) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.PausePath, slot, adminsock.None{})
}

// Resume lifts the first of these that a slot has: a pause, a hold, a stop point.
func (c *Client) Resume(ctx context.Context, slot protocol.SlotName) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.ResumePath, slot, adminsock.None{})
}

// StopBefore replaces a slot's stop point.
func (c *Client) StopBefore(
	ctx context.Context, slot protocol.SlotName, stop admin.StopRequest,
) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.StopBeforePath, slot, stop)
}

// Step lets through the next transaction that is not skipped. It is refused if expected selects another transaction.
func (c *Client) Step(ctx context.Context, slot protocol.SlotName, expected admin.Selector) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.StepPath, slot, expected)
}

// Skip has a slot leave out transactions, or parts of them. It makes all the requested skips, or none.
func (c *Client) Skip(ctx context.Context, slot protocol.SlotName, skip admin.SkipRequest) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.SkipPath, slot, skip)
}

// Unskip takes skips back.
func (c *Client) Unskip(ctx context.Context, slot protocol.SlotName, skip admin.SkipRequest) (admin.Outcome, error) {
	return call[admin.Outcome](ctx, c, adminsock.UnskipPath, slot, skip)
}

// Queue streams a slot's pending transactions, in commit order. An error comes last.
func (c *Client) Queue(
	ctx context.Context, slot protocol.SlotName, filter admin.Filter,
) iter.Seq2[admin.Transaction, error] {
	return stream[admin.Transaction](ctx, c, adminsock.QueuePath, slot, filter)
}

// Find describes the selected transaction. It also finds one that the consumer has applied, if the spool still has it.
func (c *Client) Find(ctx context.Context, slot protocol.SlotName, selector admin.Selector) (admin.Found, error) {
	return call[admin.Found](ctx, c, adminsock.FindPath, slot, selector)
}

// Rows streams a transaction's changes. An error comes last.
func (c *Client) Rows(ctx context.Context, slot protocol.SlotName, rows admin.RowsRequest) iter.Seq2[admin.Row, error] {
	return stream[admin.Row](ctx, c, adminsock.RowsPath, slot, rows)
}

// PlanUndo describes some transactions and their tables, or says why they cannot be undone. It needs the upstream.
func (c *Client) PlanUndo(
	ctx context.Context, slot protocol.SlotName, request admin.UndoRequest,
) (admin.UndoPlan, error) {
	return call[admin.UndoPlan](ctx, c, adminsock.PlanUndoPath, slot, request)
}

// Changes streams the rows of several transactions, in commit order and whatever is skipped. An error comes last.
func (c *Client) Changes(
	ctx context.Context, slot protocol.SlotName, request admin.ChangesRequest,
) iter.Seq2[admin.Change, error] {
	return stream[admin.Change](ctx, c, adminsock.ChangesPath, slot, request)
}

// Audit streams the audit log, oldest entry first. An empty slot or a zero time does not filter. An error comes last.
func (c *Client) Audit(
	ctx context.Context, slot protocol.SlotName, since time.Time,
) iter.Seq2[admin.AuditEntry, error] {
	return stream[admin.AuditEntry](ctx, c, adminsock.AuditPath, slot, since)
}

// FailoverReady reports whether promoting a standby now would lose anything. candidate is the host or address of one
// standby, or empty for every standby.
func (c *Client) FailoverReady(ctx context.Context, candidate string) (admin.Readiness, error) {
	return call[admin.Readiness](ctx, c, adminsock.ReadyPath, "", candidate)
}

// PromoteMirror has a mirror take the first relay's place. The mirror begins to serve a moment after this returns.
// Without force, the promotion is refused while the first relay answers, or if the mirror has never caught up.
func (c *Client) PromoteMirror(ctx context.Context, force bool) (admin.Mirror, error) {
	return call[admin.Mirror](ctx, c, adminsock.PromotePath, "", force)
}

// Check has the relay test its settings and its upstream.
func (c *Client) Check(ctx context.Context) (admin.Report, error) {
	return call[admin.Report](ctx, c, adminsock.CheckPath, "", adminsock.None{})
}

// Verify has the relay read its whole spool, and then repair what it can.
func (c *Client) Verify(ctx context.Context, progress func(admin.VerifyProgress)) (admin.Verification, error) {
	return withProgress[admin.Verification](ctx, c, adminsock.VerifyPath, "", adminsock.None{}, progress)
}

// Salvage decodes changes from the past into a new slot. If ctx ends first, the relay undoes the salvage.
func (c *Client) Salvage(
	ctx context.Context, slot protocol.SlotName, request admin.SalvageRequest, progress func(admin.SalvageProgress),
) (admin.Salvage, error) {
	return withProgress[admin.Salvage](ctx, c, adminsock.SalvagePath, slot, request, progress)
}

// Compare finds out whether a slot's subscriber equals the primary.
func (c *Client) Compare(
	ctx context.Context, slot protocol.SlotName, request admin.CompareRequest, progress func(admin.CompareProgress),
) (admin.Comparison, error) {
	return withProgress[admin.Comparison](ctx, c, adminsock.ComparePath, slot, request, progress)
}

// Resync makes it equal.
func (c *Client) Resync(
	ctx context.Context, slot protocol.SlotName, request admin.ResyncRequest, progress func(admin.CompareProgress),
) (admin.Resync, error) {
	return withProgress[admin.Resync](ctx, c, adminsock.ResyncPath, slot, request, progress)
}
