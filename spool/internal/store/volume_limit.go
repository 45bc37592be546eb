package store

import (
	"cmp"
	"math"
	"strings"
)

// minTableSize is the least size at which a flush begins another table.
const minTableSize = 256 << 10

// SetMaxSize tells the volume spool.max_size, or zero if that is not set. The ballast follows it at the next
// FreeSpace, and the size of a log's tables when that log is next opened.
func (v *Volume) SetMaxSize(bytes uint64) { v.maxSize.Store(bytes) }

func (v *Volume) limit() uint64 { return cmp.Or(v.maxSize.Load(), math.MaxInt64) }

// SetLean says whether the logs' databases must do without preallocating and reusing Pebble's log files.
func (v *Volume) SetLean(lean bool) { v.lean.Store(lean) }

// isLeanLog reports whether path is a log file of Pebble's that may take no more than its content. The catalog's are
// small, and their reserve lets a slot be dropped on a full volume.
func (v *Volume) isLeanLog(path string) bool {
	return v.lean.Load() && strings.HasSuffix(path, logSuffix) && v.PathBase(v.PathDir(path)) != CatalogDir
}

// tableSize returns the size at which a flush begins another table. A trim frees only whole tables, so they must be
// small beside the limit.
func (v *Volume) tableSize(memTableSize uint64) int64 {
	return int64(min(max(v.limit()/1024, minTableSize), 2*memTableSize))
}

// MaxIncoming returns how large a table that is built outside its database should get. No size counts it until then.
func (v *Volume) MaxIncoming() uint64 { return v.limit() / 64 }

// BallastSize returns the bytes that the ballast takes.
func (v *Volume) BallastSize() uint64 { return v.ballast.size() }
