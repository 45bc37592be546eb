package salvage

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
)

// output puts the decoded items before until into a feed.
type output struct {
	*logical.Importer
	until protocol.LSN
	// doubts are those that the feed does not have yet, in order.
	doubts []*doubt
	// beyond says that the items from here on are the live feed's, or not wanted.
	beyond       bool
	transactions uint64
}

func (o *output) take(m protocol.XLogData) error {
	out, err := protocol.ParseOutput(m.Data)
	if o.beyond = o.beyond || out.Position >= o.until; err != nil || o.beyond {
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

// standIn adds an item for each doubtful transaction before pos that gave none. That it gave
// nothing may be wrong too, so the slot must be held there all the same.
func (o *output) standIn(pos protocol.LSN) error {
	for ; len(o.doubts) > 0 && o.doubts[0].CommitLSN < pos; o.doubts = o.doubts[1:] {
		d := o.doubts[0]
		for _, data := range protocol.NoticeTransaction(d.XID, d.CommitLSN, d.end, d.CommitTime, "walrelay", "salvage decoded nothing of this transaction") {
			if err := o.Add(protocol.XLogData{Start: d.CommitLSN, Data: data}); err != nil {
				return err
			}
		}
	}
	return nil
}

// reach durably records that all before pos is there.
func (o *output) reach(pos protocol.LSN) error {
	if err := o.standIn(min(pos, o.until)); err != nil {
		return err
	}
	return o.Reach(min(pos, o.until))
}
