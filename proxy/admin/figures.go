package admin

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// UpstreamLag returns the WAL that the upstream was last known to have beyond the spool.
func (s Status) UpstreamLag() (bytes uint64, known bool) {
	return s.Upstream.EndLSN.Since(s.Spool.EndLSN), s.Spool.EndLSN != 0
}

// FeedLag returns the WAL that the upstream has yet to decode for a feed. A relay that takes no WAL cannot tell.
func (s Status) FeedLag(feed Feed) (bytes uint64, known bool) {
	receiving := slices.Contains([]string{"connecting", "streaming", "paused", "parked"}, feed.State)
	return max(s.Upstream.EndLSN, s.Spool.EndLSN).Since(feed.EndLSN), receiving && feed.EndLSN != 0 && s.Spool.EndLSN != 0
}

// Room returns how many bytes the spool can grow by. A mirror's spool is limited only by its volume.
func (s Spool) Room() uint64 {
	if s.MaxSizeBytes == 0 {
		return s.FreeBytes
	}
	return min(s.MaxSizeBytes-min(s.MaxSizeBytes, s.SizeBytes), s.FreeBytes)
}

// WALSize returns the part of the spool that is not feeds.
func (s Status) WALSize() uint64 {
	size := s.Spool.SizeBytes
	for _, feed := range s.Feeds {
		size -= min(size, feed.SizeBytes)
	}
	return size
}

// Needed estimates how many of the spool's bytes consumers still need, which a spool.retain of zero would not free.
// What the archive has is not needed. It assumes that the bytes of the WAL and of each feed are spread evenly over
// their LSNs.
func (s Status) Needed() uint64 {
	flushed := make(map[protocol.SlotName]protocol.LSN, len(s.Slots))
	oldestWAL := s.Oldest.LSN
	for _, slot := range s.Slots {
		if slot.State != Invalidated {
			flushed[slot.Name] = slot.FlushLSN
		}
		if slot.State == Mirrored && slot.Type == "physical" {
			oldestWAL = older(oldestWAL, slot.FlushLSN)
		}
	}
	if s.Archive != nil && oldestWAL != 0 {
		oldestWAL = max(oldestWAL, s.Archive.EndLSN)
	}
	bytes := share(s.WALSize(), max(s.Spool.StartLSN, s.Spool.CachedLSN), oldestWAL, s.Spool.EndLSN)
	for _, feed := range s.Feeds {
		var oldest protocol.LSN
		for _, name := range feed.Slots {
			oldest = older(oldest, flushed[name])
		}
		if oldest != 0 {
			oldest = max(oldest, feed.ArchivedLSN)
		}
		bytes += share(feed.SizeBytes, max(feed.StartLSN, feed.CachedLSN), oldest, feed.EndLSN)
	}
	return bytes
}

// older returns the lower of two LSNs, where zero means none.
func older(a, b protocol.LSN) protocol.LSN {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// share returns how much of the size of [start, end) falls on [from, end).
func share(size uint64, start, from, end protocol.LSN) uint64 {
	if from == 0 || end <= start {
		return 0
	}
	return uint64(float64(size) * (float64(end.Since(max(start, from))) / float64(end-start)))
}
