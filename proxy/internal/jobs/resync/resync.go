// Package resync compares a slot's subscriber with the primary, and makes it equal. docs/mechanisms.md has the method.
//
// No step needs to be undone after a crash. Each write to a running subscriber makes some rows what the stream has come
// to. A revival keeps its slot invalidated until all tables stand at the new one's beginning. So a resync that is run
// again finds what is left.
package resync

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// maxJobs is how many comparisons and resyncs run at once.
const maxJobs = 8

// Runner runs comparisons and resyncs. It is safe for concurrent use.
type Runner struct {
	Config  func() *config.Config
	Catalog *catalog.Catalog
	Slots   *slots.Table
	Dialer  *upstream.Dialer
	Cluster *cluster.Cluster
	Control *cluster.Control
	Present present.Waiter
	Log     *zap.Logger

	// busy has the slots that a job runs for. A gate has one barrier.
	busy notify.Locks[protocol.SlotName]
	jobs atomic.Int32

	mu sync.Mutex
	// probes are by the application_name that they log in with.
	probes map[string]chan string
	// failures have the error of the last resync that the relay started for a slot.
	failures map[protocol.SlotName]*protocol.Error
}

// Progress takes reports of what a job is doing.
type Progress func(admin.CompareProgress)

// job is one attempt at a comparison or a resync.
type job struct {
	*Runner
	tablediff.Pair
	slot     protocol.SlotName
	sub      tablediff.Subscription
	named    []protocol.QualifiedName
	database string
	progress Progress
	// timeline is the relay's as of the connection to the primary. standby says that this leads to one.
	timeline protocol.TimelineID
	standby  bool
	// settled is a position of the slot's queue before which each commit is visible on the primary, or zero.
	settled protocol.LSN
}

func (j *job) report(format string, args ...any) {
	j.progress(admin.CompareProgress{Text: fmt.Sprintf(format, args...)})
}

// claim reserves a slot for one job.
func (r *Runner) claim(name protocol.SlotName) (release func(), _ error) {
	if err := name.Validate(); err != nil {
		return nil, err
	}
	if r.Dialer.Owns(name) {
		return nil, slots.OwnSlot(name)
	}
	unlock := r.busy.TryLock(name)
	if unlock == nil {
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is being compared or resynced already", name)
	}
	release = func() {
		r.jobs.Add(-1)
		unlock()
	}
	if r.jobs.Add(1) > maxJobs {
		release()
		return nil, protocol.Errorf(protocol.ProgramLimitExceeded, "%d comparisons or resyncs are running already", maxJobs)
	}
	return release, nil
}

// open connects to the subscriber, and finds the slot's subscription. The job must be closed even after an error.
func (j *job) open(ctx context.Context, request admin.CompareRequest) error {
	conninfo := cmp.Or(request.Subscriber, j.Config().RuleFor(j.slot).Subscriber)
	if conninfo == "" {
		return protocol.Errorf(protocol.InvalidParameterValue, "the relay does not know how to reach the subscriber").
			WithHint("Give --subscriber, or write subscriber in the slot's rule.")
	}
	conn, err := j.Dialer.DialSubscriber(ctx, conninfo)
	if err != nil {
		return err
	}
	j.Subscriber, j.named = tablediff.NewSession(conn, "subscriber"), request.Tables
	if err := j.Subscriber.Prepare(ctx); err != nil {
		return err
	}
	if standby, _ := j.Subscriber.Value(ctx, "SELECT pg_is_in_recovery()"); standby == "t" { // Or the next query fails.
		return j.notItsSubscriber("It leads to a standby.")
	}
	found, err := j.Subscriber.SubscriptionsOf(ctx, j.slot)
	if err == nil && len(found) != 1 {
		err = j.notItsSubscriber(fmt.Sprintf("Its database has %d subscriptions with that slot_name.", len(found)))
	}
	if err != nil {
		return err
	}
	j.sub = found[0]
	return nil
}

func (j *job) notItsSubscriber(detail string) *protocol.Error {
	return protocol.Errorf(protocol.InvalidParameterValue,
		"the connection does not lead to the subscription of replication slot %q", j.slot).WithDetail("%s", detail)
}

// openPrimary connects to a database of the upstream as the relay's role.
func (j *job) openPrimary(ctx context.Context, database string) error {
	j.timeline = j.Cluster.Identity().Timeline
	conn, err := j.Dialer.To(upstream.Target{Mode: upstream.Ordinary, Database: database}).Dial(ctx, upstream.ForCompare)
	if err != nil {
		return err
	}
	if err := j.Cluster.VerifySession(conn); err != nil {
		conn.Close()
		return err
	}
	j.standby = conn.Standby()
	surrendered, err := conn.Surrender()
	if err != nil {
		return err
	}
	j.Primary, j.database = tablediff.NewSession(surrendered, "primary"), database
	if err := j.Primary.Prepare(ctx); err != nil {
		return err
	}
	if err := j.checkOrigins(ctx); err != nil {
		return err
	}
	var settings map[string]string
	if info := j.Slots.Describe(j.slot); info.Fed() {
		if share := info.Queue.Share(); share != nil {
			settings = share.Key().Settings
		}
	}
	return j.Align(ctx, settings)
}

// sameTimeline fails once the relay has followed a promotion. The old primary may still answer, with other rows.
func (j *job) sameTimeline() error {
	if j.Cluster.Identity().Timeline != j.timeline {
		return errForked
	}
	return nil
}

// checkOrigins refuses a subscription with origin = none, if the primary may have rows that it does not send for that.
func (j *job) checkOrigins(ctx context.Context) error {
	if !j.sub.NoOrigin {
		return nil
	}
	origin, err := j.Primary.Value(ctx, "SELECT roname FROM pg_replication_origin LIMIT 1")
	if origin == "" {
		return err
	}
	return protocol.Errorf(protocol.FeatureNotSupported,
		"the subscription has origin = none, and the primary has the replication origin %q", origin).
		WithDetail("A table does not show which of its rows came from there, or are on their way there.")
}

func (j *job) close() {
	for _, session := range []*tablediff.Session{j.Primary, j.Subscriber} {
		if session != nil {
			session.Close()
		}
	}
}

// tables reads the tables within both sessions' snapshots, and keeps no lock.
func (j *job) tables(ctx context.Context, named []protocol.QualifiedName) (tables []*tablediff.Table, err error) {
	err = j.apart(ctx, func() (err error) {
		tables, err = j.Tables(ctx, j.sub, named, false)
		return err
	})
	return tables, err
}

// apart calls a function within a savepoint of both transactions, and undoes all that it did there.
func (j *job) apart(ctx context.Context, do func() error) error {
	if err := j.Both(ctx, "SAVEPOINT apart"); err != nil {
		return err
	}
	failure := do()
	if err := j.Both(ctx, "ROLLBACK TO apart; RELEASE apart"); err != nil && !lostSession(failure) {
		return err
	}
	return failure
}

// lostSession reports whether an error has ended a session, or the job. Any other is one table's.
func lostSession(err error) bool {
	code := protocol.CodeOf(err)
	return err != nil && (len(code) < 2 || code[:2] == "08" || code[:3] == "57P")
}
