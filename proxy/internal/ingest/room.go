package ingest

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// roomInterval is how often a paused stream looks whether there is room again.
const roomInterval = 100 * time.Millisecond

var (
	errSpoolFull error = protocol.Errorf(protocol.ConfigurationLimitExceeded, "the spool has reached spool.max_size").
			WithDetail("WAL piles up on the upstream until there is room.").
			WithHint("Let the slot that is furthest behind catch up, drop it, or raise spool.max_size.")
	errVolumeFull error = protocol.Errorf(protocol.DiskFull, "the spool has reached what its volume can give").
			WithDetail("WAL piles up on the upstream until there is room.").
			WithHint("Let the slot that is furthest behind catch up, drop it, or free or grow the volume.")
)

// NoRoom reports whether an error came from Room.Full.
func NoRoom(err error) bool { return errors.Is(err, errSpoolFull) || errors.Is(err, errVolumeFull) }

// Volume is the file system under the spool.
type Volume interface {
	// Cramped reports whether it was nearly full when it was last measured.
	Cramped() bool
	// FreeSpace measures it.
	FreeSpace() (uint64, error)
}

// Room says whether the WAL log, or the feeds' logs, may grow. Retention sets it, and the streams go by it.
// It is safe for concurrent use.
type Room struct {
	volume Volume
	// full says that consumers hold the logs at their limit, and byVolume that this is below spool.max_size.
	full, byVolume atomic.Bool
}

// NewRoom returns a room that goes by the volume alone until Set is called.
func NewRoom(volume Volume) *Room { return &Room{volume: volume} }

// Set says whether the logs are at their limit, and whether it is the volume that sets that limit.
func (r *Room) Set(full, byVolume bool) {
	r.byVolume.Store(byVolume)
	r.full.Store(full)
}

// Full returns why the logs may not grow, or nil. A nil Room is never full.
func (r *Room) Full() error {
	if r == nil {
		return nil
	}
	switch full := r.full.Load(); {
	case r.volume.Cramped(), full && r.byVolume.Load():
		return errVolumeFull
	case full:
		return errSpoolFull
	}
	return nil
}

// Wait returns once the logs may grow, or ctx ends.
func (r *Room) Wait(ctx context.Context) {
	for r.Full() != nil && notify.Pause(ctx, roomInterval, nil) {
		_, _ = r.volume.FreeSpace() // It stays cramped if that fails.
	}
}
