package spool

import (
	"errors"
	"strconv"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// The ballast is let go in pieces, so that whoever filled the volume cannot take all of it at once.
const (
	ballastPieces = 16
	maxBallast    = 32 << 20
)

// priority is how many pieces a write must leave.
type priority int

const (
	// A table can wait, since its data is in Pebble's log.
	forTable priority = 12
	forLog   priority = 10
	// forSurvival is for starting, for dropping a slot, and for trimming.
	forSurvival priority = 0
)

// ballast is space that is held for the moment when the volume is full.
type ballast struct {
	mu sync.Mutex
	// held counts the pieces that are known to have their space.
	held int
	// hopeless says that the file system cannot hold space for a file.
	hopeless bool
}

// fill makes the missing pieces, as far as they fit into spare bytes. It does without any that it cannot make.
func (b *ballast) fill(fs vfs.FS, dir string, size, spare uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for piece := size / ballastPieces; b.held < ballastPieces && spare >= piece && !b.hopeless; spare -= piece {
		if fs.MkdirAll(fs.PathJoin(dir, ballastDir), 0o700) != nil {
			return
		}
		f, err := fs.OpenReadWrite(fs.PathJoin(dir, ballastDir, strconv.Itoa(b.held)), vfs.WriteCategoryUnspecified)
		if err != nil {
			return
		}
		if err = errors.Join(f.Preallocate(0, int64(piece)), f.Close()); err != nil {
			b.hopeless = !noSpace(err)
			return
		}
		b.held++
	}
}

// release removes a piece, also one from an earlier run, and reports whether there was one.
func (b *ballast) release(fs vfs.FS, dir string, p priority) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for piece := ballastPieces - 1; piece >= int(p); piece-- {
		if fs.Remove(fs.PathJoin(dir, ballastDir, strconv.Itoa(piece))) == nil {
			b.held = min(b.held, piece)
			return true
		}
	}
	return false
}
