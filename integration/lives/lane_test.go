package lives

import (
	"fmt"
	"slices"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// clientRole is the role of the subscriptions and the looks. It is not the relay's, so that their settings can differ.
const clientRole = "subscriber"

// lane is a publisher and a subscriber that serve one history after another.
type lane struct {
	owner                 laneOwner
	publisher, subscriber *harness.Server
	usersFile             string
}

// laneOwner is the harness.T of a lane's servers. It reports their failures to the history that is using them,
// and collects their cleanups, so that the servers outlive that history.
type laneOwner struct {
	*testing.T
	cleanups []func()
}

func (o *laneOwner) Cleanup(f func()) { o.cleanups = append(o.cleanups, f) }

// enter gives the lane to a history, and starts the servers if it has none. A history that fails may leave
// anything behind, so its servers are closed.
func (l *lane) enter(t *testing.T, site *harness.Site) {
	l.owner.T = t
	t.Cleanup(func() {
		if t.Failed() {
			l.close(t)
		}
	})
	if l.publisher != nil {
		return
	}
	w := site.NewWorld(&l.owner)
	common := []string{
		"max_replication_slots = 40", "deadlock_timeout = 100ms", "log_line_prefix = '%m [%p] '",
		"timezone = UTC", "log_timezone = UTC", "jit = off",
	}
	// With so little memory for decoding, the large transactions are streamed or spilled.
	l.publisher = w.Primary(append(common, "wal_level = logical", "logical_decoding_work_mem = 64kB",
		"max_wal_senders = 40")...)
	l.subscriber = w.Primary(append(common, "wal_retrieve_retry_interval = 50ms",
		"max_sync_workers_per_subscription = 4")...)
	l.publisher.Exec(fmt.Sprintf("CREATE ROLE %s LOGIN REPLICATION PASSWORD '%s' IN ROLE pg_read_all_data",
		clientRole, harness.Password))
	l.publisher.Exec(fmt.Sprintf("SELECT pg_replication_origin_create('%s')", foreignOrigin))
	l.usersFile = w.File("users", l.publisher.Exec(fmt.Sprintf(
		`SELECT format('"%%s" "%%s"', rolname, rolpassword) FROM pg_authid WHERE rolname = '%s'`, clientRole))+"\n")
}

// close ends the lane's servers. If t has failed, it gets the end of their logs.
func (l *lane) close(t *testing.T) {
	cleanups := l.owner.cleanups
	*l = lane{owner: laneOwner{T: t}}
	for _, cleanup := range slices.Backward(cleanups) {
		cleanup()
	}
}
