//go:build torture

package torture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

const (
	// timeout is how long each end of a stream bears silence before it gives up.
	timeout = 3 * time.Second
	delay   = time.Second

	nodeSettings = `
hot_standby_feedback = on
primary_slot_name = 'db1'
synchronous_standby_names = '` + usualStandbys + `'
synchronous_commit = local
wal_keep_size = 128MB
max_wal_senders = 40
max_replication_slots = 60
max_standby_streaming_delay = 100ms
logical_decoding_work_mem = 64kB
`
	serverSettings = `
wal_sender_timeout = 3s
wal_receiver_timeout = 3s
wal_retrieve_retry_interval = 500ms
max_wal_size = 128MB
max_prepared_transactions = 20
log_replication_commands = off
`
)

// cluster is the installation under test. Every replication connection runs over a link that can fail.
//
//	primary --> first relay --> candidate, live and delayed subscribers, taps
//	                 |--------> mirror, archive
//	                 `--------> tier relay --> standby, subscriber, taps
type cluster struct {
	*harness.World
	t *testing.T
	verdict
	*journal
	sharing
	// ctx is cancelled when the run ends. The run then waits for the goroutines in background.
	ctx        context.Context
	background sync.WaitGroup

	nodes [2]*harness.Server
	pair  [2]*relay
	tier  *relay
	// leader is the index of the primary in nodes, and serving that of the first relay in pair.
	leader  atomic.Int32
	serving int

	// gateway leads to the store of the pair's archive.
	gateway *harness.Gateway

	standby, impostor *harness.Server
	subscribers       map[string]*harness.Server
	// paths has the links of each path: one to each node, one to each relay of the pair, or one to the tier relay.
	paths map[parts][]*harness.Link

	workload                 *workload
	timelines                *timelines
	reference, textReference *reference
	// references has those two, and the sharers'.
	references []*reference
	taps       []*tap
	guests     []*guest
	guestsMade int
	// adoptions counts the guests' slots that a relay has adopted.
	adoptions atomic.Int64
	// grouped has the transactions that went to parallel workers, by a relay's process and a slot.
	grouped  map[string]uint64
	snapshot *snapshot
	// reports has the furthest protocol.LSN that each tap has reported, by its slot.
	reports sync.Map
	// judged has a bit for each entry of trespasses that got its expected answer. An outage's error does not count.
	judged atomic.Int64

	samples    []sample
	peakMemory uint64
}

// relay is one of the cluster's three relays, with a disk and a config file of its own.
type relay struct {
	*harness.Relay
	disk    *harness.Volume
	monitor harness.Monitor
	file    string
	// role is the part of the config file that stays the same across reloads.
	role     string
	killedAt time.Time
	// promoteAfter is its mirror.promote_after. Zero stands for patient.
	promoteAfter time.Duration
}

func (c *cluster) primary() *harness.Server   { return c.nodes[c.leader.Load()] }
func (c *cluster) candidate() *harness.Server { return c.nodes[1-c.leader.Load()] }
func (c *cluster) first() *relay              { return c.pair[c.serving] }
func (c *cluster) mirror() *relay             { return c.pair[1-c.serving] }

// conninfo returns a connection string that lists the links of a path.
func (c *cluster) conninfo(path parts) string {
	var hosts []harness.Endpoint
	for _, link := range c.paths[path] {
		hosts = append(hosts, link)
	}
	return harness.Hosts(hosts...) + " dbname=postgres sslmode=disable"
}

func newCluster(t *testing.T, w *harness.World, seed uint64, j *journal) *cluster {
	c := &cluster{
		World: w, t: t, ctx: t.Context(), subscribers: map[string]*harness.Server{}, paths: map[parts][]*harness.Link{},
		journal: j, sharing: sharing{random: rand.New(rand.NewPCG(seed, 4))}, grouped: map[string]uint64{},
	}
	c.gateway = w.Gateway(w.ObjectStore())
	c.nodes = [2]*harness.Server{w.Publisher(serverSettings, nodeSettings), w.Reserve()}
	c.impostor = w.PrimaryWithSegments(2, "wal_level = logical")
	c.primary().Exec(schema + primarySchema + sharersSchema)
	c.timelines = &timelines{all: []timeline{{id: 1, dir: filepath.Join(c.primary().Dir, "pg_wal")}}}
	c.reference, c.textReference = c.newReference(pgoutput), c.newReference(testDecoding)
	sharers := c.newSharers()
	c.startRelays()
	c.startReplicas()

	c.workload = c.startWorkload(seed)
	c.background.Go(c.trespass)
	for _, tap := range append([]*tap{
		{slot: "wal_tap", path: consumerPath}, {slot: "change_tap", path: consumerPath, logical: true},
		{slot: "stream_tap", path: consumerPath, logical: true, streams: true},
		{slot: "delayed_tap", path: consumerPath, logical: true, streams: true, delay: delay},
		{slot: "tier_wal_tap", path: tierConsumerPath},
		{slot: "tier_change_tap", path: tierConsumerPath, logical: true, streams: true},
		{slot: "text_tap", path: consumerPath, logical: true, text: true},
		{slot: "tier_text_tap", path: tierConsumerPath, logical: true, text: true},
	}, sharers...) {
		tap.cluster, c.taps = c, append(c.taps, tap)
		c.background.Go(func() { tap.create(c.primaryConninfo); tap.run(c.ctx) })
	}
	t.Cleanup(c.background.Wait)
	return c
}

// describe logs each relay's status if the run has failed.
func (c *cluster) describe() {
	if !c.t.Failed() {
		return
	}
	for _, r := range c.relays() {
		r.Signal(syscall.SIGCONT)
		c.t.Logf("%s:\n%s", filepath.Base(filepath.Dir(r.Dir)), r.Try("status").Stdout)
	}
}

func (c *cluster) primaryConninfo() string {
	return fmt.Sprintf("host=127.0.0.1 port=%d user=%s dbname=postgres sslmode=disable",
		c.primary().Port(), harness.Superuser)
}

func (c *cluster) startRelays() {
	c.pair, c.tier = [2]*relay{c.newRelay(), c.newRelay()}, c.newRelay()
	for i := range 2 {
		c.paths[upstreamPath] = append(c.paths[upstreamPath], c.Link(c.nodes[i]))
		for _, path := range []parts{mirrorPath, consumerPath, tierPath} {
			c.paths[path] = append(c.paths[path], c.Link(c.pair[i]))
		}
	}
	c.paths[tierConsumerPath] = []*harness.Link{c.Link(c.tier)}

	c.first().role, c.mirror().role = c.pairRole(), c.pairRole()
	c.start(c.first())
	c.awaitFirst(0)
	c.first().AwaitState("streaming")
	c.start(c.mirror())
	c.awaitMirror(patient)
	c.tier.role = fmt.Sprintf(`name = 'tier'
upstream.conninfo = '%s target_session_attrs=any'
slot = [{ name = 'tiered', parallel = 3 }]
`, c.conninfo(tierPath))
	c.start(c.tier)
	c.tier.AwaitState("streaming")
}

func (c *cluster) newRelay() *relay {
	r := &relay{Relay: c.NewRelay(c.primary()), disk: c.Disk(600), monitor: c.Monitor(), file: c.File("relay.toml", "")}
	users := c.File("users", fmt.Sprintf("%q %q\n", plainRole, plainPassword))
	r.Dir, r.Conninfo = filepath.Join(r.disk.Dir, "relay"), ""
	r.Flags = []string{
		"--config", r.file, r.monitor.Flag(), "--auth-users-file", users, "--upstream-timeout", timeout.String(),
		"--max-memory", fmt.Sprint(maxMemory>>20, "MB"),
	}
	return r
}

// pairRole returns the settings that both relays of the pair run from.
func (c *cluster) pairRole() string {
	links := c.paths[upstreamPath]
	return fmt.Sprintf(`mirror.of = '%s'
mirror.wait_for = 'second'
upstream.conninfo = '%s'
upstream.margin = '5s'
spool.max_size = '64MB'
archive = { url = 's3://%s/pair', endpoint = 'http://%s', retain = '20s' }
failover.wait_for = ['db1', 'db2']
standby = [{ conninfo = '%s' }, { conninfo = '%s' }]
slot = [
  { name = 'live', parallel = 4 },
  { name = 'delayed', delay = '%[7]s', parallel = 2 },
  { name = 'delayed*', delay = '%[7]s' },
]
`, c.conninfo(mirrorPath), c.conninfo(upstreamPath), harness.Bucket, harness.Address(c.gateway),
		harness.DatabaseConninfo(links[0]), harness.DatabaseConninfo(links[1]), delay)
}

func (c *cluster) configure(r *relay, reloadable string) {
	if r != c.tier {
		reloadable += fmt.Sprintf("\nmirror.promote_after = '%ds'", int(cmp.Or(r.promoteAfter, patient).Seconds()))
	}
	c.Must(os.WriteFile(r.file, []byte(r.role+reloadable), 0o600))
}

func (c *cluster) start(r *relay) {
	c.configure(r, "spool.retain = '5s'")
	r.Start()
}

func (c *cluster) startReplicas() {
	c.first().Run("slot", "create", "db2")
	c.candidate().Rebuild(c.paths[consumerPath][0], "db2", c.followsPair())
	c.standby = c.Standby(c.paths[tierConsumerPath][0], "standby")
	for _, name := range []string{"live", "delayed", "tiered"} {
		s, path := c.Primary(serverSettings), consumerPath
		if name == "tiered" {
			path = tierConsumerPath
		}
		s.Exec(schema + "ALTER TABLE wide ADD extra text")
		s.Configure("max_parallel_apply_workers_per_subscription = 4")
		s.WaitForEachRow("scratch")
		options := append(c.subscriptionOptions(), "streaming = parallel")
		if slices.Contains(twoPhaseSubscribers, name) {
			options = append(options, "two_phase")
		}
		s.CreateSubscription(name, c.conninfo(path), "p", options...)
		c.subscribers[name] = s
	}
	for _, s := range c.subscribers {
		s.AwaitCopied()
	}
}

// followsPair returns the setting with which a standby streams from whichever relay of the pair serves.
func (c *cluster) followsPair() string {
	return fmt.Sprintf("primary_conninfo = '%s'", c.conninfo(consumerPath))
}

// raise fails the run if any goroutine has recorded a broken promise.
func (c *cluster) raise() {
	c.t.Helper()
	if text := c.verdict.first.Load(); text != nil {
		c.t.Fatal(*text)
	}
}

// require records the promise p as broken unless holds is true. It then fails the run if any promise is broken.
func (c *cluster) require(holds bool, p promise, format string, args ...any) {
	c.t.Helper()
	if !holds {
		c.broken(p, format, args...)
	}
	c.raise()
}

// await repeats pending until it returns nil. It fails the run as soon as a promise is broken.
func (c *cluster) await(pending func() error) {
	c.t.Helper()
	c.Eventually(func() error { c.raise(); return pending() })
}

// unless returns nil if holds is true, and otherwise an error with the formatted message.
func unless(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// retry repeats an attempt until it succeeds or ctx ends.
func retry(ctx context.Context, attempt func() error) {
	for ctx.Err() == nil && attempt() != nil {
		nap(ctx, 300*time.Millisecond)
	}
}

func nap(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// connect returns a connection that ends with ctx.
func connect(ctx context.Context, conninfo string) (_ *harness.Session, hangUp func(), err error) {
	conn, err := pgconn.Connect(ctx, conninfo+" connect_timeout=5")
	if err != nil {
		return nil, nil, err
	}
	socket := conn.Conn()
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	return &harness.Session{Conn: conn}, func() { stop(); _ = socket.Close() }, nil
}

// ask runs a statement on a new connection, and returns its rows.
func ask(ctx context.Context, conninfo, sql string) (string, error) {
	session, hangUp, err := connect(ctx, conninfo)
	if err != nil {
		return "", err
	}
	defer hangUp()
	return session.Try(sql)
}

func sqlState(err error) string {
	if refusal, is := errors.AsType[*pgconn.PgError](err); is {
		return refusal.Code
	}
	return ""
}
