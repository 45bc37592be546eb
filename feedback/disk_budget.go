package feedback

const (
	// MinSizePerFeed is how much of spool.max_size each feed needs. The feeds are sure of about a fifth of that, which
	// holds a feed's newest table, its newest log of Pebble's and its MANIFESTs.
	MinSizePerFeed = 3 << 20

	// roomyWALFiles and roomyFeedFiles are the most that Pebble's log files take if they are preallocated and kept for
	// reuse: nine files of 110% of a memtable.
	roomyWALFiles, roomyFeedFiles = 80 << 20, 40 << 20
	// maxSlack is more than arrives between two passes of retention.
	maxSlack = 256 << 20
	// maxOvershoot is more than is written between the logs' reaching their limit and the streams' stopping.
	maxOvershoot = 64 << 20
)

// DiskBudget divides the spool's size limit between its content and Pebble's own files.
type DiskBudget struct {
	// Limit is the most that the WAL log and the feeds' logs may take together.
	Limit uint64
	Feeds int
	// Spare is how much of the volume large items may take beyond the limit.
	Spare uint64
}

// NewDiskBudget returns the budget for a data directory that may take size bytes, of which overhead are not in its
// logs, on a volume that can give it available bytes. The budget leaves room for what is still written once the logs
// have reached their limit. Half of the rest of the volume is left to other programs.
func NewDiskBudget(size, overhead, available uint64, feeds int) DiskBudget {
	return DiskBudget{
		Limit: size - min(overhead, size/2) - min(size/8, maxOvershoot), Feeds: feeds,
		Spare: (available - min(available, size)) / 2,
	}
}

// Lean reports whether Pebble's log files must take no more than their content. Preallocating and reusing them makes
// a sync faster, but is allowed only while that cannot take over a quarter of the limit.
func (b DiskBudget) Lean() bool { return roomyWALFiles+uint64(b.Feeds)*roomyFeedFiles > b.Limit/4 }

// WALFiles returns how much the WAL log may have in Pebble's log files under a lean budget.
func (b DiskBudget) WALFiles() uint64 { return b.Limit / 16 }

// FeedFiles returns how much one feed may have in Pebble's log files under a lean budget.
func (b DiskBudget) FeedFiles() uint64 { return b.Limit / 16 / uint64(max(1, b.Feeds)) }

// Retainable returns the size above which spool.retain is given up. It lies below the limit, so that what arrives
// before the next trim still fits.
func (b DiskBudget) Retainable() uint64 { return b.Limit - min(b.Limit/4, maxSlack) }

// Allowance returns how much the logs may write before the next trim, if the logs take used bytes now. A byte can be
// in Pebble's log and in a table at once, so that is half of the room. It slows streams, and never stops them.
func (b DiskBudget) Allowance(used uint64) uint64 {
	return max((b.Limit-min(b.Limit, used))/2, min(b.Limit/64, maxOvershoot/8))
}

// MaxFeedsWithin returns how many feeds a spool.max_size has room for. Zero stands for no limit.
func MaxFeedsWithin(maxSize uint64) int {
	if maxSize == 0 {
		return MaxFeeds
	}
	return int(min(maxSize/MinSizePerFeed, MaxFeeds))
}
