package wal

import (
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// SkipTo gives up all that the log has, and has it go on at the segment that contains pos. It does nothing unless that
// segment begins past the log's end. It is for a mirror whose first relay has trimmed what lies between. The log must
// have no writer.
func (w *Log) SkipTo(pos protocol.LSN) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	view := w.View()
	if !view.Started() || view.SegmentSize().Floor(pos) <= view.End() {
		return nil
	}
	next := *view.layout
	next.Start, next.Remnants = view.SegmentSize().Floor(pos), nil
	next.Branches = []catalog.Branch{{Timeline: next.History.Tip(), From: next.Start}}
	if err := w.catalog.PutWALLayout(catalog.WALLayout(next), nil); err != nil {
		return err
	}
	w.publish(func(v *View) {
		v.end, v.tail = next.Start, tail{}
		v.setLayout(&next)
	})
	// After a crash here, the next trim removes the old chunks.
	if err := w.db.Trim(branch{}.bound(0), view.layout.bound(view.Cached()), next.bound(next.Start)); err != nil {
		return fmt.Errorf("trim WAL log: %w", err)
	}
	return nil
}
