package retention

import (
	"context"
	"sync/atomic"

	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool"
)

// Room says whether a part of the spool may grow. One without a Keeper goes by the volume alone.
type Room struct {
	Spool *spool.Spool
	// full says that consumers hold it at its limit, and byVolume that this is below spool.max_size.
	full, byVolume atomic.Bool
}

// Full returns why it may not grow, or nil.
func (r *Room) Full() error {
	switch full := r.full.Load(); {
	case r.Spool.Cramped(), full && r.byVolume.Load():
		return physical.ErrVolumeFull
	case full:
		return physical.ErrSpoolFull
	}
	return nil
}

// Wait returns once it is not full, or ctx ends.
func (r *Room) Wait(ctx context.Context) {
	for r.Full() != nil && notify.Pause(ctx, busyInterval, nil) {
		_, _ = r.Spool.FreeSpace() // It stays cramped if that fails.
	}
}

// limit lowers a limit while it is reached, or the relay would reconnect for every segment.
func (r *Room) limit(bytes uint64) uint64 {
	if r.full.Load() {
		return bytes - bytes/10
	}
	return bytes
}
