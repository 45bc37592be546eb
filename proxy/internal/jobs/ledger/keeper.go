package ledger

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// lookInterval is how often the keeper looks for the changes that nothing tells it of.
	lookInterval = time.Second
	// Between two passes it rests restFactor times as long as the first took, within minRest and lookInterval.
	minRest, restFactor = 20 * time.Millisecond, 4
	// After a failure it waits for twice as long as the last time, from minRetry on. The most is maxRetry if the failure
	// is a problem, and else maxFirstRetry.
	minRetry, maxRetry, maxFirstRetry = 100 * time.Millisecond, 5 * time.Second, 10 * time.Minute
	// patience is how long Await waits, and grace how long a failure lasts before Problem has it.
	patience, grace = 2 * time.Second, 10 * time.Second
)

// ErrReplaced ends a relay that has come back after a recovery.
var ErrReplaced error = protocol.Fatalf(protocol.CannotConnectNow,
	"this relay was given up for lost, and walrelay recover has replaced it").
	WithHint("Keep it from starting, and delete its data directory.")

// errStandby says that the upstream cannot have a ledger.
var errStandby = errors.New("the upstream is a standby")

// Options are a Keeper's settings and collaborators.
type Options struct {
	// Enabled is upstream.ledger.
	Enabled bool
	// Lineage is that of the relay's role.
	Lineage  uint64
	Catalog  *catalog.Catalog
	Slots    *slots.Table
	Promises slots.Promises
	Dialer   *upstream.Dialer
	Cluster  *cluster.Cluster
	Guard    *guard.Guard
	Log      *zap.Logger
}

// Keeper keeps the upstream's ledger up to date. It is the only writer of the catalog's record of it, and is safe for
// concurrent use.
type Keeper struct {
	Options
	wanted notify.Signal

	// The fields up to mu belong to Run. onUpstream is the ledger as of the stream that began at readFor, and the
	// upstream's WAL has it before flushed.
	onUpstream *Ledger
	readFor    time.Time
	flushed    protocol.LSN
	promised   map[catalog.Promise]bool
	lapses     map[protocol.SlotName]feedback.Lapses
	// refusing has the databases whose last login has failed.
	refusing map[string]bool

	// storeMu orders the changes of the record.
	storeMu sync.Mutex

	mu     sync.Mutex
	record catalog.Ledger
	// passed is closed at the end of the next pass to begin.
	passed chan struct{}
	// failure is that of the last pass, and needed says that it matters.
	failure      error
	failingSince time.Time
	needed       bool
}

// New returns a keeper that is not running yet.
func New(options Options) (*Keeper, error) {
	record, err := options.Catalog.Ledger()
	return &Keeper{
		Options: options, wanted: notify.NewSignal(), record: record, passed: make(chan struct{}),
		lapses: map[protocol.SlotName]feedback.Lapses{}, refusing: map[string]bool{},
	}, err
}

// Run keeps the ledger until ctx ends. It fails only if the relay must not run.
func (k *Keeper) Run(ctx context.Context) error {
	for retry := minRetry; ctx.Err() == nil; {
		edited, began := k.Slots.Edited(), time.Now()
		k.mu.Lock()
		passed := k.passed
		k.passed = make(chan struct{})
		k.mu.Unlock()
		err := k.pass(ctx)
		if errors.Is(err, ErrReplaced) {
			return err
		}
		k.note(ctx, err)
		close(passed)
		if err != nil {
			notify.Pause(ctx, retry, k.Cluster.Interrupted())
			retry = min(2*retry, k.longestRetry())
			continue
		}
		retry = minRetry
		select {
		case <-k.wanted:
			continue
		case <-time.After(min(max(restFactor*time.Since(began), minRest), lookInterval)):
		case <-ctx.Done():
		}
		select {
		case <-k.wanted:
		case <-edited:
		case <-k.Promises.Due():
		case <-time.After(lookInterval):
		case <-ctx.Done():
		}
	}
	return nil
}

func (k *Keeper) longestRetry() time.Duration {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.needed {
		return maxRetry
	}
	return maxFirstRetry
}

// Await returns once the ledger has the slots as they are now, unless it cannot be written within a moment.
func (k *Keeper) Await(ctx context.Context) {
	k.mu.Lock()
	passed, failing := k.passed, k.failure != nil
	k.mu.Unlock()
	if k.Enabled && !failing {
		k.wanted.Raise()
		notify.Pause(ctx, patience, passed)
	}
}

// Problem says why the ledger is out of date, if that matters and is not just an outage. Otherwise it returns nil.
func (k *Keeper) Problem() *protocol.Error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.failure == nil || !k.needed || time.Since(k.failingSince) < grace || !k.Cluster.Reached() {
		return nil
	}
	return protocol.Describe(k.failure)
}

func (k *Keeper) note(ctx context.Context, err error) {
	// A relay that serves only WAL may have no right to SQL, and loses only its slots' names without a ledger.
	needed := err != nil && k.Record().Written
	if err != nil && !needed && !errors.Is(err, errStandby) {
		needed = slices.ContainsFunc(k.Slots.List(), slots.Info.Fed)
	}
	if err != nil && ctx.Err() == nil {
		k.Log.Debug("could not write the ledger", zap.Error(err))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.failure == nil {
		k.failingSince = time.Now()
	}
	k.failure, k.needed = err, needed
}

// Record returns the catalog's record of the ledger. Its slices must not be changed.
func (k *Keeper) Record() catalog.Ledger {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.record
}

// Store durably changes the catalog's record of the ledger.
func (k *Keeper) Store(change func(*catalog.Ledger)) error {
	k.storeMu.Lock()
	defer k.storeMu.Unlock()
	record := k.Record()
	change(&record)
	if err := k.Catalog.PutLedger(record); err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.record = record
	return nil
}

// pass writes the ledger if it is out of date. It reads it again for each new stream from the upstream, which may be
// another server, or have had another relay meanwhile.
func (k *Keeper) pass(ctx context.Context) error {
	switch {
	case !k.Cluster.Reached():
		return nil
	case !k.Enabled:
		return k.withdraw(ctx)
	}
	stream := k.Cluster.Status().Since
	next, promises := k.draft()
	if !stream.Equal(k.readFor) || next.outdates(k.onUpstream) {
		k.readFor = time.Time{}
		if err := k.write(ctx, next, promises); err != nil {
			return err
		}
		k.readFor = stream
	}
	if k.Guard.State().Position < k.flushed { // The guard holds acknowledgements back meanwhile anyway.
		return nil
	}
	return k.settle(promises)
}

// draft returns the ledger as it should be, and puts its promises in force.
func (k *Keeper) draft() (*Ledger, map[catalog.Promise]bool) {
	guarding := k.Guard.State()
	next := &Ledger{
		Format: format, Lineage: k.Lineage, Replaces: k.Record().Replaces, Timeline: k.Cluster.Identity().Timeline,
		Awaited: guarding.Awaited(guarding.WaitFor),
	}
	now, promises, had := time.Now(), map[catalog.Promise]bool{}, map[protocol.SlotName]bool{}
	for promise := range k.promised {
		had[promise.Slot] = true
	}
	maps.DeleteFunc(k.lapses, func(_ protocol.SlotName, l feedback.Lapses) bool { return l.Over(now) })
	for _, s := range k.Promises.Make(func(name protocol.SlotName) bool { return k.lapses[name].Barred(now) }) {
		next.add(s)
		switch {
		case s.Promise.Feed != 0:
			promises[s.Promise] = true
		case had[s.Name] && s.Fed() && !s.Queue.HoldsBack():
			k.lapses[s.Name] = k.lapses[s.Name].With(now)
		}
	}
	next.addRules(k.Slots.Rules())
	k.promised = promises
	return next, promises
}

// write gives the upstream a ledger, unless it has one that does as well.
func (k *Keeper) write(ctx context.Context, next *Ledger, promises map[catalog.Promise]bool) error {
	conn, text, err := k.read(ctx, next)
	if err != nil {
		return k.unwritten(err)
	}
	defer conn.Close()
	k.onUpstream, _ = Decode(text) // One that cannot be read is replaced.
	if k.onUpstream != nil && slices.Contains(k.onUpstream.Replaces, k.Lineage) {
		return ErrReplaced
	}
	if next.outdates(k.onUpstream) || k.onUpstream == nil && text != "" {
		if err := k.replace(conn, text, next, promises); err != nil {
			return err
		}
	}
	k.flushed, err = conn.WALEnd()
	return err
}

// replace writes a ledger in place of the text that was read.
func (k *Keeper) replace(conn *upstream.Conn, text string, next *Ledger, promises map[catalog.Promise]bool) error {
	before := k.Record()
	if text == "" {
		before.Written, before.Promises = false, nil
	}
	if conn.Standby() {
		return k.refused(before, errStandby)
	}
	replacement, err := next.encode()
	if err != nil {
		return k.refused(before, err)
	}
	err = k.Store(func(record *catalog.Ledger) {
		all := maps.Clone(promises)
		for _, promise := range record.Promises {
			all[promise] = true
		}
		record.Written, record.Promises = true, slices.Collect(maps.Keys(all))
	})
	if err != nil {
		return k.unwritten(err)
	}
	switch err := conn.ReplaceLedger(text, replacement); {
	case err == nil:
		k.onUpstream = next
		return nil
	case protocol.CodeOf(err) == "" || protocol.CodeOf(err) == protocol.ConnectionFailure || protocol.Describe(err).Fatal:
		return err // It may have been committed.
	default:
		return k.refused(before, err)
	}
}

// refused goes back to the promises from before a write that is certain to have failed, and returns the cause.
// Otherwise an upstream that can never have a ledger would keep a dead consumer's WAL.
func (k *Keeper) refused(before catalog.Ledger, cause error) error {
	if now := k.Record(); now.Written != before.Written || len(now.Promises) != len(before.Promises) {
		err := k.Store(func(record *catalog.Ledger) { record.Written, record.Promises = before.Written, before.Promises })
		if err != nil {
			return err
		}
	}
	return k.unwritten(cause)
}

// unwritten ends the promises that have not got as far as the catalog, and returns the cause.
func (k *Keeper) unwritten(cause error) error {
	stored := map[catalog.Promise]bool{}
	for _, promise := range k.Record().Promises {
		stored[promise] = true
	}
	k.Promises.KeepOnly(stored)
	return cause
}

// settle ends all promises but those that the upstream's ledger now has.
func (k *Keeper) settle(promises map[catalog.Promise]bool) error {
	stored := k.Record().Promises
	withdrawn := func(promise catalog.Promise) bool { return !promises[promise] }
	if len(stored) != len(promises) || slices.ContainsFunc(stored, withdrawn) {
		err := k.Store(func(record *catalog.Ledger) { record.Promises = slices.Collect(maps.Keys(promises)) })
		if err != nil {
			return err
		}
	}
	k.Promises.KeepOnly(promises)
	return nil
}

// withdraw removes the ledger of a relay that is to keep none. Its promises end even if that fails.
func (k *Keeper) withdraw(ctx context.Context) error {
	if err := k.settle(nil); err != nil || !k.Record().Written {
		return err
	}
	conn, text, err := k.read(ctx, &Ledger{})
	if err != nil {
		return err
	}
	defer conn.Close()
	if text != "" {
		if err := conn.ReplaceLedger(text, ""); err != nil {
			return err
		}
	}
	return k.Store(func(record *catalog.Ledger) { record.Written = false })
}

// read connects to a database that lets the relay in, and returns the upstream's ledger. Some plugins send an empty
// transaction for the ledger's commit, so the databases of the slots in next come last.
func (k *Keeper) read(ctx context.Context, next *Ledger) (_ *upstream.Conn, text string, err error) {
	databases, rank := Databases(k.Dialer), map[string]int{}
	for _, entry := range next.Entries {
		if entry.Database != "" && !slices.Contains(databases, entry.Database) {
			databases = append(databases, entry.Database)
		}
		rank[entry.Database] = 1
	}
	for database := range k.refusing {
		rank[database] = 2
	}
	slices.SortStableFunc(databases, func(a, b string) int { return cmp.Compare(rank[a], rank[b]) })
	for _, database := range databases {
		conn, refusal := k.Dialer.To(upstream.Target{Mode: upstream.Ordinary, Database: database}).
			Dial(ctx, upstream.ForLedger)
		if refusal == nil {
			delete(k.refusing, database)
			return k.readOn(conn)
		}
		err = cmp.Or(err, refusal)
		if !RefusesDatabase(refusal) {
			break
		}
		k.refusing[database] = true
	}
	return nil, "", err
}

func (k *Keeper) readOn(conn *upstream.Conn) (_ *upstream.Conn, text string, err error) {
	err = k.Cluster.VerifySession(conn)
	if err == nil {
		text, err = conn.ReadLedger()
	}
	if err != nil {
		conn.Close()
		return nil, "", err
	}
	return conn, text, nil
}

// Replaced reports whether the upstream's ledger says that a recovery has replaced the relay of a lineage.
func Replaced(ctx context.Context, dialer *upstream.Dialer, lineage uint64) (_ bool, err error) {
	var conn *upstream.Conn
	for _, database := range Databases(dialer) {
		conn, err = dialer.To(upstream.Target{Mode: upstream.Ordinary, Database: database}).Dial(ctx, upstream.ForLedger)
		if !RefusesDatabase(err) {
			break
		}
	}
	if err != nil {
		return false, err
	}
	defer conn.Close()
	text, err := conn.ReadLedger()
	if err != nil {
		return false, err
	}
	found, err := Decode(text)
	return found != nil && slices.Contains(found.Replaces, lineage), err
}

// Databases returns those from which to try to reach the ledger, which is the same from all of them.
func Databases(dialer *upstream.Dialer) []string {
	named := dialer.Database()
	if named == "" || named == "replication" {
		named = "postgres"
	}
	return slices.Compact([]string{named, "template1"})
}

// RefusesDatabase reports whether a login's failure may concern only the database that it asked for.
func RefusesDatabase(err error) bool {
	return slices.Contains([]protocol.SQLState{
		protocol.InvalidAuthorization, protocol.InvalidCatalogName, protocol.InsufficientPrivilege,
		protocol.ObjectNotInPrerequisiteState,
	}, protocol.CodeOf(err))
}
