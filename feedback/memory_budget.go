package feedback

import "math/bits"

const (
	// DefaultMemory is max_memory where no control group sets a lower limit.
	DefaultMemory = 512 << 20
	// MinMemory is the lowest max_memory.
	MinMemory = 128 << 20

	// programMemory is the program's code and constants, which Go's collector does not count.
	programMemory = 32 << 20
	// fixedMemory is the program, the catalog, and the WAL log with its memtables and its tail.
	fixedMemory = programMemory + 40<<20
	// feedMemory is what a feed takes besides three times its memtable, which is two memtables and its buffers.
	feedMemory = 512 << 10
	// sessionMemory is a session's stacks and its smallest buffers.
	sessionMemory = 88 << 10

	// A feed's memtable, and a stream's writes, have a size within these bounds.
	minMemTable, maxMemTable = 256 << 10, 4 << 20
	minWrite, maxWrite       = 16 << 10, 128 << 10
	// turnMemory is what a stream takes while it reads the spool.
	turnMemory = 1 << 20
	// archivePieces is how many pieces are on their way to the archive at a time.
	archivePieces = 5
	// maxBackfills bounds the upstream's connections that backfills take. Each needs memoryPerBackfill of the budget,
	// of which it uses a seventh.
	maxBackfills, memoryPerBackfill = 8, 64 << 20
)

// MemoryBudget is max_memory, in bytes. Its methods share it out.
type MemoryBudget uint64

// DefaultMemoryWithin returns the budget under a control group's limit, which is zero if there is none. It leaves a
// quarter of that limit to the kernel's buffers for the relay's files and sockets.
func DefaultMemoryWithin(groupLimit uint64) MemoryBudget {
	if groupLimit == 0 {
		return DefaultMemory
	}
	return MemoryBudget(min(max(groupLimit/4*3>>20<<20, MinMemory), DefaultMemory))
}

// powerOfTwo returns the highest power of two up to n, within bounds that are such powers.
func powerOfTwo(n, lowest, highest uint64) uint64 {
	return 1 << (bits.Len64(min(max(n, lowest), highest)) - 1)
}

// MemTable returns the size of the memtable for the nth of the open feeds, counted from one. A memtable keeps its size
// while its feed is open, and a larger one makes fewer tables. So the first feeds get large ones, and the sum grows
// only slowly with the others.
func (b MemoryBudget) MemTable(nth int) uint64 {
	first := (uint64(b) - min(uint64(b), 96<<20)) / 52
	return powerOfTwo(max(first/uint64(max(1, nth)), uint64(b)/1024), minMemTable, maxMemTable)
}

// WriteSize returns how much each of that many streams may write at once. A stream whose consumer does not read holds
// that much.
func (b MemoryBudget) WriteSize(streams int) int {
	return int(powerOfTwo(uint64(b)/32/uint64(max(1, streams)), minWrite, maxWrite))
}

// Turns returns how many streams may read the spool at once.
func (b MemoryBudget) Turns() int { return int(b / 32 / turnMemory) }

// Parked returns how many bytes the streams that wait may keep of what they have read.
func (b MemoryBudget) Parked() int { return int(b / 16) }

// Backfills returns how many streams may fetch WAL from the upstream at once.
func (b MemoryBudget) Backfills() int { return int(min(b/memoryPerBackfill, maxBackfills)) }

// HeapLimit returns the size of the heap at which Go's collector must run, however often that is.
func (b MemoryBudget) HeapLimit() int64 { return int64(b - programMemory - b/32) }

// MemoryUsers is what takes a share of a budget of its own.
type MemoryUsers struct {
	Feeds, Sessions int
	Archive         bool
}

// Fits reports whether some users fit beside each other and the streams' shared eighth, however busy they are.
func (b MemoryBudget) Fits(users MemoryUsers) bool {
	used := fixedMemory + uint64(b)/8 + uint64(users.Sessions)*sessionMemory
	if users.Archive {
		used += b.ArchiveCache() + archivePieces*b.ArchivePiece()
	}
	for nth := range users.Feeds {
		used += feedMemory + 3*b.MemTable(nth+1)
	}
	return used <= uint64(b)
}

// Needed returns the lowest budget from b on, in steps of 16 MB, that fits some users.
func (b MemoryBudget) Needed(users MemoryUsers) MemoryBudget {
	for !b.Fits(users) {
		b += 16 << 20
	}
	return b
}

// GarbagePercent returns by how much a heap with that many live bytes may grow before the next collection. A large heap
// is mostly memtables and buffers, which have no pointers, so collecting it more often costs little.
func GarbagePercent(live uint64) int {
	return int(powerOfTwo(4*(64<<20)/max(1, live), 1, 4) * 25)
}

// ArchiveCache returns how many bytes of the archive's objects are kept for the streams that read through it.
func (b MemoryBudget) ArchiveCache() uint64 { return uint64(b / 16) }

// ArchivePiece returns the size of the archive's objects before compression.
func (b MemoryBudget) ArchivePiece() uint64 { return powerOfTwo(uint64(b/128), 1<<20, 4<<20) }
