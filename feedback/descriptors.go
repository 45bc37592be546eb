package feedback

// These are the file descriptors that the parts of a relay can have open at once.
const (
	// fixedDescriptors covers the catalog and the WAL log (32), the runtime and the listeners (16), HTTP clients (64),
	// operators' commands (32), and the connections of the WAL stream and the jobs (32).
	fixedDescriptors = 176
	// feedDescriptors covers a feed's database, its files of definitions, a flush, and its stream from the upstream.
	feedDescriptors = 16
	// sessionDescriptors covers a client's socket, its upstream session, and a file or a connection for one command.
	sessionDescriptors = 3
	// SpareSockets is how many clients can be connected beyond all that, to be refused or to cancel a command.
	SpareSockets = 32

	// The logs share a cache of open tables, which gets a sixteenth of the descriptors within these bounds.
	minOpenTables, maxOpenTables = 64, 4096
)

// Descriptors says how a relay's file descriptors are spoken for. The spool's share comes first, since Pebble ends
// the process if it cannot open a file.
type Descriptors struct {
	// Limit is the process's RLIMIT_NOFILE.
	Limit int
	// Feeds counts the feeds that have a log. Sockets counts the clients' connections, and Sessions those of them that
	// have been admitted, so Sessions <= Sockets.
	Feeds, Sockets, Sessions int
}

// OpenTables returns how many tables the spool may keep open.
func (d Descriptors) OpenTables() int { return min(max(d.Limit/16, minOpenTables), maxOpenTables) }

// free returns how many descriptors nobody has a claim to. It is negative while spare sockets are in use.
func (d Descriptors) free() int {
	clients := d.Sockets + d.Sessions*(sessionDescriptors-1)
	return d.Limit - fixedDescriptors - SpareSockets - d.OpenTables() - d.Feeds*feedDescriptors - clients
}

// Fits reports whether the limit covers all that is counted.
func (d Descriptors) Fits() bool { return d.free() >= 0 }

// FitsWithSpares is Fits for a new socket, which may be one of the spare ones.
func (d Descriptors) FitsWithSpares() bool { return d.free() >= -SpareSockets }

// WithConsumers returns d with at least one session for each feed, since a feed is of no use without one.
func (d Descriptors) WithConsumers() Descriptors {
	d.Sessions = max(d.Sessions, d.Feeds)
	d.Sockets = max(d.Sockets, d.Sessions)
	return d
}

// MaxSessions returns how many sessions fit beside the feeds.
func (d Descriptors) MaxSessions() int {
	return max(0, Descriptors{Limit: d.Limit, Feeds: d.Feeds}.free()/sessionDescriptors)
}

// Needed returns a limit that covers all that is counted. It is the lowest one, if d does not fit.
func (d Descriptors) Needed() int {
	for !d.Fits() {
		d.Limit -= d.free() // A higher limit has more open tables, so it can take several rounds.
	}
	return d.Limit
}
