package store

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

// priority is the number of ballast pieces that a write must leave for more urgent writes.
type priority int

const (
	// forTable is for writing a table, which can wait because its data is in Pebble's log.
	forTable priority = 12
	// forLog is for writing Pebble's log.
	forLog priority = 10
	// forSurvival is for starting, for dropping a slot, and for trimming.
	forSurvival priority = 0
)

// ballast is disk space that the spool reserves in files, and gives up when the volume is full.
type ballast struct {
	mu sync.Mutex
	// reserved counts the pieces that are known to have their space, and piece is the size of each.
	reserved int
	piece    uint64
	// hopeless says that the file system cannot reserve space for a file.
	hopeless bool
}

// fill creates the missing pieces of a ballast of size bytes, as far as they fit into spare bytes. A piece that
// cannot be created is no error.
func (b *ballast) fill(fs vfs.FS, dir string, size, spare uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	piece := size / ballastPieces
	if piece != b.piece {
		b.reserved, b.piece = 0, piece
	}
	for ; b.reserved < ballastPieces && spare >= piece && !b.hopeless; spare -= piece {
		if err := fs.MkdirAll(fs.PathJoin(dir, BallastDir), 0o700); err != nil {
			return
		}
		path := fs.PathJoin(dir, BallastDir, strconv.Itoa(b.reserved))
		if allocated(fs.Stat(path)) > piece+piece/8+diskBlock { // It was made under a higher spool.max_size.
			_ = fs.Remove(path)
		}
		f, err := fs.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
		if err != nil {
			return
		}
		if err := errors.Join(f.Preallocate(0, int64(piece)), f.Close()); err != nil {
			b.hopeless = !noSpace(err)
			return
		}
		b.reserved++
	}
}

// size returns the bytes of the pieces that are known to have their space.
func (b *ballast) size() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return uint64(b.reserved) * b.piece
}

// release removes one piece that a write of priority p may use, and reports whether there was one. Pieces from an
// earlier run of the relay count too.
func (b *ballast) release(fs vfs.FS, dir string, p priority) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for piece := ballastPieces - 1; piece >= int(p); piece-- {
		if err := fs.Remove(fs.PathJoin(dir, BallastDir, strconv.Itoa(piece))); err == nil {
			b.reserved = min(b.reserved, piece)
			return true
		}
	}
	return false
}
