package overlay

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// chunkSize is about how much text of a call's rows goes into one setting.
const chunkSize = 128 << 10

var (
	errCanceled = protocol.Errorf(protocol.QueryCanceled, "canceling statement due to user request")
	errTimedOut = protocol.Errorf(protocol.QueryCanceled, "canceling statement due to statement timeout")
)

// Attachment is what a call that gets or peeks at changes asks of a slot.
type Attachment struct {
	Slot    protocol.SlotName
	Options []protocol.Option
	// TextFunction is the function's name if it returns text, and otherwise empty.
	TextFunction string
}

// reading is the state's entry for a call that reads from a slot in the relay. See changesRows.
type reading struct {
	ID uint64 `json:"id"`
	// Chunks is an array of the names of the settings that have the rows. They are this reading's as long as the setting
	// that Stamp names has its ID.
	Chunks string `json:"chunks"`
	Stamp  string `json:"stamp"`
	// Failure is the text of a refusal, if the call fails.
	Failure string `json:"failure,omitzero"`
}

// read carries out the calls of a query that is about to be sent, as far as they are for slots in the relay. It returns
// their readings by their indexes. The only error is errBatchFailed.
//
// A server that is running a query takes no data from outside. So the call's arguments are evaluated first, and its
// rows are put into settings of the client's transaction, from which the query reads them.
func (o *Overlay) read(ctx context.Context, calls []changesCall, with bound) (map[int]reading, error) {
	readings, first := map[int]reading{}, true
	if len(calls) == 0 {
		return readings, nil
	}
	o.requestEnded = ctx.Done()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	o.cancelReading.Store(&cancel)
	for i, call := range calls {
		if !o.mayHave(call.slot) {
			continue
		}
		arguments, err := o.evaluate(ctx, call, with)
		if errors.Is(err, errBatchFailed) {
			return nil, err
		}
		if first { // All that the client has sent before has run by now.
			first = false
			o.gets.forget()
		}
		if _, here := o.relay.Slots.Find(arguments.Slot); err == nil && (!here || !arguments.Allowed) {
			continue
		}
		o.lastReading++
		entry := reading{ID: o.lastReading, Stamp: fmt.Sprintf("walrelay.changes_%s_%d", o.relay.Dialer.Name(), i)}
		if err == nil {
			err = o.readCall(ctx, call, arguments, &entry)
		}
		switch {
		case errors.Is(err, errBatchFailed):
			return nil, errBatchFailed
		case errors.Is(err, slots.ErrNotHere):
			continue
		case err != nil:
			entry.Chunks, entry.Failure = "{}", failureText(slots.Worded(err, o.relay.Cluster.MajorVersion(), slots.BySQL))
		}
		readings[i] = entry
	}
	return readings, nil
}

// mayHave reports whether the relay has the slot of that name, or any slot if the name is empty.
func (o *Overlay) mayHave(name protocol.SlotName) bool {
	if name == "" {
		return slices.ContainsFunc(o.relay.Slots.List(), func(i slots.Info) bool { return !i.Phase.Tombstone() })
	}
	_, here := o.relay.Slots.Find(name)
	return here
}

// Cancel interrupts the reading of changes, if any is going on. It is safe for concurrent use.
func (o *Overlay) Cancel() {
	if cancel := o.cancelReading.Load(); cancel != nil {
		(*cancel)(errCanceled)
	}
}

// readCall puts a call's rows into the client's session, and names their settings in entry. A get keeps its slot.
func (o *Overlay) readCall(ctx context.Context, call changesCall, a changesArguments, entry *reading) error {
	if timeout, _ := units.ParseMilliseconds(a.Timeout); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, errTimedOut)
		defer cancel()
	}
	lease, omit, err := o.attachCall(ctx, call, a)
	if err != nil {
		return interrupted(ctx, err)
	}
	before, _ := lease.Gate().Progress()
	asked := feedback.ChangesCall{
		Get: call.gets(), Reader: o.client.Reader(), Present: a.Present, UpToLSN: a.UpToLSN, UpToRows: a.UpToRows,
	}
	stage := stage{overlay: o, entry: entry}
	var result sender.RowsResult
	asked.From, err = lease.BeginCall(ctx, asked.Get)
	if err == nil {
		result, err = o.relay.Sender.ReadRows(ctx, sender.RowsRequest{
			Router: lease, Gate: lease.Gate(), Call: asked, End: asked.End(before), Paused: lease.FeedPaused, Omit: omit,
			Row: func(lsn protocol.LSN, xid protocol.XID, data []byte) error { return stage.add(ctx, lsn, xid, data) },
		})
	}
	if err == nil {
		err = stage.finish(ctx)
	}
	lease.Gate().Amend(func(d feedback.Delivery) feedback.Delivery { return d.Read(asked, before) })
	switch outcome := asked.Outcome(before, result.Reached, result.Short); {
	case err != nil:
	case asked.Get:
		o.gets.add(entry.ID, &get{slot: a.Slot, lease: lease, held: true, from: asked.From, outcome: outcome})
		return nil
	default:
		lease.Gate().Amend(func(d feedback.Delivery) feedback.Delivery { return d.Peeked(outcome) })
	}
	lease.Close()
	return interrupted(ctx, err)
}

// interrupted returns the cause of ctx's end in place of an error that this may have caused.
func interrupted(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil && !errors.Is(err, errBatchFailed) {
		return context.Cause(ctx)
	}
	return err
}

func (o *Overlay) attachCall(
	ctx context.Context, call changesCall, a changesArguments,
) (_ *slots.Lease, omit protocol.Omissions, err error) {
	if err := o.checkMayUseSlots(ctx); err != nil {
		return nil, omit, err
	}
	if o.gets.hold(a.Slot) { // Its rows would depend on whether the server runs the get first.
		return nil, omit, protocol.Errorf(protocol.FeatureNotSupported,
			"cannot read replication slot %q again in a query that gets its changes", a.Slot).
			WithDetail("The slot is in the relay.").WithHint("Send each call as a query of its own.")
	}
	options, err := a.options()
	if err != nil {
		return nil, omit, err
	}
	attachment := Attachment{Slot: a.Slot, Options: options}
	if !call.binary() {
		attachment.TextFunction = call.function
	}
	return o.attach(ctx, attachment)
}

// stage puts rows into settings of the client's transaction. A row is its number, LSN, xid and data in base64, with
// commas between them, and a space separates two rows.
type stage struct {
	overlay *Overlay
	entry   *reading
	rows    int
	text    []byte
	chunks  []string
}

func (s *stage) add(ctx context.Context, lsn protocol.LSN, xid protocol.XID, data []byte) error {
	if len(s.text) > 0 {
		s.text = append(s.text, ' ')
	}
	s.rows++
	s.text = base64.StdEncoding.AppendEncode(fmt.Appendf(s.text, "%d,%s,%d,", s.rows, lsn, xid), data)
	if len(s.text) < chunkSize {
		return nil
	}
	return s.send(ctx)
}

func (s *stage) finish(ctx context.Context) (err error) {
	if len(s.text) > 0 {
		err = s.send(ctx)
	}
	s.entry.Chunks = "{" + strings.Join(s.chunks, ",") + "}"
	return err
}

// send sets the next setting. The names are the same for each query, since a session never forgets a name.
func (s *stage) send(ctx context.Context) error {
	const sql = `SELECT pg_catalog.set_config($1, $2, true) IS NULL, pg_catalog.set_config($3, $4, true) IS NULL`
	name := fmt.Sprint(s.entry.Stamp, "_", len(s.chunks))
	_, err := s.overlay.runHidden(ctx, &pgproto3.Parse{Query: sql}, &pgproto3.Bind{Parameters: [][]byte{
		[]byte(s.entry.Stamp), strconv.AppendUint(nil, s.entry.ID, 10), []byte(name), s.text,
	}})
	s.chunks, s.text = append(s.chunks, name), s.text[:0]
	return err
}
