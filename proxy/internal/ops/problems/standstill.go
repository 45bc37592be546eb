package problems

import (
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// Standstill says since when a value in the status has stayed the same.
type Standstill struct {
	Since time.Time
	// End is where the spool's WAL ended at that time.
	End   protocol.LSN
	value uint64
}

// Watched names a value that becomes a problem by standing still.
type Watched string

const (
	watchedXmin        Watched = "xmin"
	watchedCatalogXmin Watched = "catalog_xmin"
	watchedGuard       Watched = "guard"
)

func watchedCopy(standby admin.Standby, slot admin.SyncedSlot) Watched {
	return Watched(string(slot.Name) + " on " + standby.Address)
}

// watchedValues returns the values that are expected to move, or to go away.
func watchedValues(s *admin.Status) map[Watched]uint64 {
	values := map[Watched]uint64{}
	if s.Oldest.Xmin != 0 {
		values[watchedXmin] = uint64(s.Oldest.Xmin)
	}
	if s.Oldest.CatalogXmin != 0 {
		values[watchedCatalogXmin] = uint64(s.Oldest.CatalogXmin)
	}
	if s.Guard != nil && s.Guard.HeldBytes > 0 {
		values[watchedGuard] = uint64(s.Guard.SafeLSN)
	}
	for _, standby := range s.Standbys {
		for _, slot := range standby.Slots {
			if slot.State == "waiting" {
				values[watchedCopy(standby, slot)] = 0
			}
		}
	}
	return values
}

// Standstills follows the watched values from one status to the next. The zero value is ready, and safe for concurrent
// use.
type Standstills struct {
	mu   sync.Mutex
	last map[Watched]Standstill
}

// Observe takes in a status, and returns since when each of its watched values has stood still. The map is immutable.
func (s *Standstills) Observe(now time.Time, status *admin.Status) map[Watched]Standstill {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := map[Watched]Standstill{}
	for name, value := range watchedValues(status) {
		still, known := s.last[name]
		if !known || still.value != value {
			still = Standstill{Since: now, End: status.Spool.EndLSN, value: value}
		}
		next[name] = still
	}
	s.last = next
	return next
}

// stillFor reports whether a value has stood still for some time.
func (f Facts) stillFor(name Watched, patience time.Duration) bool {
	still, known := f.Standstills[name]
	return known && f.Now.Sub(still.Since) >= patience
}
