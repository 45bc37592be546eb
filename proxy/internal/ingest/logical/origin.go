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

var errMayHaveOrigin = fmt.Errorf("%w: it may have a replication origin", errCannotStage)

// originCheck makes sure that a streamed transaction has no replication origin. A whole one has an Origin message with
// the origin's position. A streamed one lacks that position, and has the message only if its first change is a row's,
// and not, say, the catalog change of a TRUNCATE.
type originCheck struct {
	// needless says that the stream has no such transactions, since it leaves them out or comes from a relay.
	needless bool
	// wal is nil in a relay that takes none.
	wal *wal.Log
}

// atFirstChange is given whether the transaction's first message shows that it has no origin.
func (c originCheck) atFirstChange(shown bool) error {
	if shown || c.needless || c.wal != nil {
		return nil
	}
	return errMayHaveOrigin
}

// atCommit goes by the commit's record, or else by the first change.
func (c originCheck) atCommit(ctx context.Context, commit protocol.StreamControl, shown bool) error {
	if c.needless {
		return nil
	}
	if record, found := c.record(ctx, commit); found {
		shown = !record.Replicated
	}
	if !shown {
		return errMayHaveOrigin
	}
	return nil
}

func (c originCheck) record(ctx context.Context, commit protocol.StreamControl) (_ walrec.Record, found bool) {
	if c.wal == nil {
		return walrec.Record{}, false
	}
	view := c.wal.View()
	ctx, cancel := context.WithTimeout(ctx, walPatience)
	defer cancel()
	for view.End() < commit.End && notify.Pause(ctx, walStall, view.Changed()) && view != c.wal.View() {
		view = c.wal.View()
	}
	if !view.Started() || !view.Has(commit.Position) {
		return walrec.Record{}, false
	}
	buf := make([]byte, protocol.MaxWALPayload)
	layout := walrec.Layout{SystemID: view.SystemID(), SegmentSize: view.SegmentSize(), PageSize: usualPageSize}
	read := func(pos protocol.LSN) ([]byte, error) { return view.Read(pos, buf) }
	record, err := walrec.NewReader(layout, read, commit.Position).Next()
	return record, err == nil && record.Start == commit.Position && record.End == commit.End
}
