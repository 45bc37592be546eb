package logical

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// A streamed commit waits up to walPatience for its record, unless the WAL log stands still for walStall.
	walPatience, walStall = 10 * time.Second, 2 * time.Second
	// usualPageSize is that of nearly every server. With another, a record across two pages cannot be read.
	usualPageSize = 8192
)

var (
	errMayHaveOrigin = fmt.Errorf("%w: it may have a replication origin", errCannotStage)
	errMayHaveUndone = fmt.Errorf("%w: it may have rolled back a subtransaction without a Stream Abort", errCannotStage)
	// A streamed logical message does not name its subtransaction, so nothing shows whether it was rolled back.
	errHasMessage = fmt.Errorf("%w: it has a logical message", errCannotStage)
)

// commitCheck makes sure of two things that a streamed transaction does not show, and its commit's record does.
//
// It must have no replication origin. A whole one has an Origin message with the origin's position. A streamed one
// lacks that position, and has the message only if its first change is a row's, and not, say, the catalog change of a
// TRUNCATE.
//
// And each subtransaction that has had no Stream Abort must have committed. PostgreSQL sends none for one that it has
// streamed from a spill file of more than 4,096 changes, unless it has also streamed some of it from memory. It spills
// in the middle of a toasted row, and before it has reached the position at which the stream starts.
type commitCheck struct {
	// needless says that the stream comes from a relay, which has made this check.
	needless bool
	// noOrigin says that the stream leaves out the transactions that have an origin.
	noOrigin bool
	// wal is nil in a relay that takes none. major is the version that writes it.
	wal   *wal.Log
	major int
}

// atFirstChange is given whether the transaction's first message shows that it has no origin.
func (c commitCheck) atFirstChange(shown bool) error {
	if shown || c.needless || c.noOrigin || c.wal != nil {
		return nil
	}
	return errMayHaveOrigin
}

// atCommit goes by the commit's record, or else by what the stream has shown.
func (c commitCheck) atCommit(ctx context.Context, commit protocol.StreamControl, txn *staged) error {
	if c.needless || c.noOrigin && txn.subtransactions.within(txn.aborted, nil) {
		return nil
	}
	local, committed := txn.beganWithRow, xidSet{}
	if record, found := c.record(ctx, commit); found {
		local = !record.Replicated
		for _, xid := range record.Subtransactions(c.major) {
			committed.add(xid)
		}
	}
	switch {
	case !local && !c.noOrigin:
		return errMayHaveOrigin
	case !txn.subtransactions.within(txn.aborted, committed):
		return errMayHaveUndone
	}
	return nil
}

func (c commitCheck) record(ctx context.Context, commit protocol.StreamControl) (_ walrec.Record, found bool) {
	if c.wal == nil {
		return walrec.Record{}, false
	}
	view := c.wal.View()
	ctx, cancel := context.WithTimeout(ctx, walPatience)
	defer cancel()
	for view.End() < commit.End && notify.Pause(ctx, walStall, view.Changed()) && view != c.wal.View() {
		view = c.wal.View()
	}
	if !view.Started() || !view.HasCached(commit.Position) {
		return walrec.Record{}, false
	}
	buf := make([]byte, protocol.MaxWALPayload)
	layout := walrec.Layout{SystemID: view.SystemID(), SegmentSize: view.SegmentSize(), PageSize: usualPageSize}
	read := func(pos protocol.LSN) ([]byte, error) { return view.Read(pos, buf) }
	record, err := walrec.NewReader(layout, read, commit.Position).Next()
	return record, err == nil && record.Start == commit.Position && record.End == commit.End
}
