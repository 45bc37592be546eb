package feeds

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Trace is what a share's key has had past a fork, on that share and on those that its slots came from.
type Trace struct {
	// Origin is the share that had the key at the fork, or nil if the spool no longer tells.
	Origin *Share
	// Lost is a feedback.Cut's. Without an origin it is the fork, since any position may then have had an item.
	Lost protocol.LSN
	// Earlier are the feeds that were read on the way, apart from the share's own.
	Earlier []*Feed
}

// Trace follows a share back to a fork. The caller keeps the share's log open, and no log may be cut meanwhile.
func (s *Share) Trace(ctx context.Context, fork protocol.LSN) (Trace, error) {
	return s.trace(ctx, fork, map[feedback.ShareRef]bool{})
}

func (s *Share) trace(ctx context.Context, fork protocol.LSN, seen map[feedback.ShareRef]bool) (Trace, error) {
	seen[s.Ref()] = true
	start, _ := s.Range()
	t := Trace{Origin: s, Lost: protocol.MaxLSN}
	if start > fork {
		t = s.traceBefore(ctx, fork, seen)
	}
	err := s.WithLog(func(*feedlog.Log) error {
		first, err := s.FirstItem(ctx, max(start, fork))
		t.Lost = min(t.Lost, first)
		return err
	})
	if now, end := s.Range(); end == 0 || now > max(start, fork) { // The log was deleted or trimmed meanwhile.
		t.Lost = fork
	}
	if err == nil {
		err = context.Cause(ctx)
	}
	return t, err
}

// traceBefore returns the trace of a share whose slots went on to this one. It passes over one that cannot be read.
func (s *Share) traceBefore(ctx context.Context, fork protocol.LSN, seen map[feedback.ShareRef]bool) Trace {
	start, _ := s.Range()
	for _, f := range s.set.List() {
		record := f.record.Load()
		for _, handover := range record.Handovers {
			earlier := f.Share(handover.Share)
			if handover.To != s.Ref() || seen[earlier.Ref()] {
				continue
			}
			// Its log may have been cut since. If it ended before this one starts, what lay between has been trimmed.
			if handover.Cut.At == fork && handover.Cut.End >= start {
				return Trace{Origin: earlier, Lost: handover.Cut.Lost}
			}
			if _, end := earlier.Range(); end < start || !slices.Equal(record.History, s.Record().History) {
				continue
			}
			if t, err := earlier.trace(ctx, fork, seen); err == nil && t.Origin != nil {
				t.Earlier = append(t.Earlier, f)
				return t
			}
		}
	}
	return Trace{Lost: fork}
}
