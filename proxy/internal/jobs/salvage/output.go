package salvage

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
)

// output puts the decoded items before until into a feed.
type output struct {
	*logical.Importer
	until protocol.LSN
	// doubts are the doubtful transactions that the feed does not have yet, in commit order.
	doubts []*doubt
	// beyond says that decoding has reached until. The items from there on are in the live feed, or are not wanted.
	beyond       bool
	transactions uint64
}

func (o *output) take(m protocol.XLogData) error {
	out, err := protocol.ParseOutput(m.Data)
	o.beyond = o.beyond || out.Position >= o.until
	if err != nil || o.beyond {
		return err
	}
	if out.Position != 0 {
		if err := o.standIn(out.Position); err != nil {
			return err
		}
	}
	if out.Kind == protocol.OutBegin {
		o.transactions++
	}
	if len(o.doubts) > 0 && o.doubts[0].CommitLSN == out.Position {
		o.doubts = o.doubts[1:]
	}
	return o.Add(m)
}

// standIn adds a placeholder item for each doubtful transaction before pos that was decoded to nothing. That result may
// be wrong too, so the slot must be held there all the same.
func (o *output) standIn(pos protocol.LSN) error {
	for ; len(o.doubts) > 0 && o.doubts[0].CommitLSN < pos; o.doubts = o.doubts[1:] {
		d := o.doubts[0]
		messages := protocol.NoticeTransaction(d.XID, d.CommitLSN, d.end, d.CommitTime,
			"walrelay", "salvage decoded nothing of this transaction")
		for _, data := range messages {
			if err := o.Add(protocol.XLogData{Start: d.CommitLSN, Data: data}); err != nil {
				return err
			}
		}
	}
	return nil
}

// reach durably records that the feed has everything before pos.
func (o *output) reach(pos protocol.LSN) error {
	if err := o.standIn(min(pos, o.until)); err != nil {
		return err
	}
	return o.Reach(min(pos, o.until))
}
