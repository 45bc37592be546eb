package feedlog

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	// maxLongItems is how many of a log's items are remembered for their length.
	maxLongItems = 16
	// maxPartSize is more than a part takes on disk.
	maxPartSize = maxWholeEntry + 2*blockSize
)

// longItems remembers the items with the most parts, so that they can be measured without a search. It is safe for
// concurrent use.
type longItems struct {
	mu sync.Mutex
	// parts has the number of durable parts that an item is known to have, by the position of its blocks.
	parts map[protocol.LSN]uint32
}

// note records that an item has at least the parts before next. It forgets the shortest other item if need be.
func (s *longItems) note(next cursor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.parts == nil {
		s.parts = map[protocol.LSN]uint32{}
	}
	if s.parts[next.from] == 0 && len(s.parts) > maxLongItems {
		delete(s.parts, slices.MinFunc(slices.Collect(maps.Keys(s.parts)), func(a, b protocol.LSN) int {
			return cmp.Compare(s.parts[a], s.parts[b])
		}))
	}
	s.parts[next.from] = max(s.parts[next.from], next.part)
}

// keep forgets the items outside [start, end), and returns the others.
func (s *longItems) keep(start, end protocol.LSN) map[protocol.LSN]uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.parts, func(from protocol.LSN, _ uint32) bool { return from < start || from >= end })
	return maps.Clone(s.parts)
}

// recallLongItems finds the long items of a log that was just opened. Such an item has the last key of some table.
func (l *Log) recallLongItems() {
	for _, table := range l.db.Tables() {
		if last, valid := decodeCursor(table.Last); valid && last.part > 0 && last.from < l.View().End {
			l.long.note(last)
		}
	}
}

// Measure returns the log's size, and how much of that is in large items. An open item that grows or is discarded
// meanwhile counts as the most that it was, so that its bytes are never taken for those of other items.
func (l *Log) Measure(view *View, oversize uint64) (size uint64, large feedback.LargeItems, err error) {
	before, err := l.largeItems(view, oversize)
	size = l.Size()
	if err != nil {
		return size, before, err
	}
	large, err = l.largeItems(view, oversize)
	large.Open = max(large.Open, before.Open)
	return size, large, err
}

// largeItems measures the staged transactions with the item that is being written past a view's end, and the view's
// largest item if that takes more than oversize bytes on disk.
func (l *Log) largeItems(view *View, oversize uint64) (large feedback.LargeItems, err error) {
	var largest protocol.LSN
	for from, parts := range l.long.keep(view.Cached, protocol.MaxLSN) {
		if from > view.End || from < view.End && uint64(parts)*maxPartSize+store.MaxBatchSize <= oversize {
			continue
		}
		size := l.db.SizeOf(cursor{from: from}.key(), cursor{from: from + 1}.key())
		if from == view.End {
			large.Open = size + min(l.db.LogFilesSize(), uint64(parts)*blockSize)
		} else if size > max(oversize, large.Finished) {
			large.Finished, largest = size, from
		}
	}
	large.Open += l.Staged()
	if largest != 0 {
		var last block
		last, err = l.blockAt(largest)
		large.FinishedEnd = last.end
	}
	if damage.Is(err) {
		err = nil // The item is retained as any other, and the damage is reported elsewhere.
	}
	return large, err
}
