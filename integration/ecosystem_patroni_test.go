//go:build ecosystem

package integration

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// patroniSettings make a member small and quick, and keep it to loopback.
const patroniSettings = `
scope: cluster
name: {name}
restapi: {listen: '{api}', connect_address: '{api}'}
etcd3: {host: '{etcd}'}
watchdog: {mode: 'off'}
bootstrap:
  initdb: [no-sync, {encoding: UTF8}, {wal-segsize: '1'}]
  dcs:
    loop_wait: 1
    ttl: 60
    retry_timeout: 20
    {dcs}
postgresql:
  listen: '{address}'
  connect_address: '{address}'
  data_dir: {dir}
  pgpass: {dir}.pgpass
  authentication:
    superuser: {username: ` + harness.Superuser + `}
    replication: {username: ` + harness.Role + `, password: ` + harness.Password + `}
  basebackup: [no-sync, {checkpoint: fast}]
  parameters: {unix_socket_directories: '', fsync: 'off', shared_buffers: 16MB, wal_retrieve_retry_interval: 100ms}
  pg_hba:
    - host all ` + harness.Superuser + ` 127.0.0.1/32 trust
    - host all,replication all 127.0.0.1/32 scram-sha-256
`

var patroniNames = [2]string{"db1", "db2"}

// patroniCluster is two members and their etcd.
type patroniCluster struct {
	w     *harness.World
	nodes [2]*harness.Server
	ctl   *harness.Tool
}

// newPatroniCluster returns once the second member streams from the first. dcs is added to bootstrap.dcs.
func newPatroniCluster(w *harness.World, dcs string) patroniCluster {
	w.Need("/usr/lib/python3/dist-packages/etcd", "python3-etcd")
	c, patroni, etcd := patroniCluster{w: w}, w.Tool("patroni", "patroni"), w.Vacant()
	clients, peers := "http://"+harness.Address(etcd), "http://"+harness.Address(w.Vacant())
	w.Tool("etcd", "etcd-server").Spawn("--data-dir", w.Dir(), "--listen-client-urls", clients,
		"--advertise-client-urls", clients,
		"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers,
		"--initial-cluster", "default="+peers).AwaitLog("ready to serve")
	for i, name := range patroniNames {
		c.nodes[i] = w.Managed()
		file := w.ToolFile(name+".yml", strings.NewReplacer(
			"{name}", name, "{api}", harness.Address(w.Vacant()), "{etcd}", harness.Address(etcd),
			"{dcs}", strings.ReplaceAll(dcs, "\n", "\n    "),
			"{address}", harness.Address(c.nodes[i]), "{dir}", c.nodes[i].Dir).Replace(patroniSettings))
		c.ctl = w.Tool("patronictl", "patroni", "--config-file", file)
		patroni.Spawn(file).AwaitLog("no action. I am (" + name + ")")
	}
	c.nodes[1].AwaitStreaming(c.nodes[0])
	return c
}

func (c patroniCluster) apply(settings string) {
	c.ctl.Run("edit-config", "--force", "--apply", c.w.ToolFile("change.yml", settings))
}

// switchTo makes the member heir the leader, and waits until the other member streams from it. patronictl can
// refuse for a moment, and its exit status does not say so.
func (c patroniCluster) switchTo(heir int) {
	c.w.Until("a switchover", func() bool {
		return strings.Contains(c.ctl.Await("switchover", "--force", "--candidate", patroniNames[heir]),
			"Successfully switched over")
	})
	c.nodes[1-heir].AwaitStreaming(c.nodes[heir])
}

// relayBelowPatroni takes the manual's first step.
func relayBelowPatroni(w *harness.World) (patroniCluster, *harness.Relay) {
	c := newPatroniCluster(w, recipe(w, "use_slots"))
	c.nodes[0].Exec("CREATE TABLE t (id serial PRIMARY KEY, v text); CREATE PUBLICATION p FOR TABLE t; " +
		"GRANT SELECT ON t TO " + harness.Role)
	settings := strings.ReplaceAll(recipe(w, "[failover]"), "host=db1,db2 user=replicator",
		harness.Hosts(c.nodes[0], c.nodes[1]))
	relay := w.NewRelay(c.nodes[0], "--config", w.File("relay.toml", settings))
	relay.Conninfo = ""
	relay.Start()
	relay.AwaitState("streaming")
	return c, relay
}

func TestEcosystemPatroniSwitchover(t *testing.T) {
	w := newWorld(t)
	c, relay := relayBelowPatroni(w)
	standby, subscriber, absent := w.Standby(relay, "standby"), w.Subscriber(relay, "s"), w.Subscriber(relay, "absent")
	absent.Disable("absent")
	feed := relay.AwaitFeeds(1)[0].Name
	relay.AwaitCopy(c.nodes[1], string(feed), "blocked", "Patroni")
	equal(t, "ready without the feed's slot", relay.Readiness().Ready, false)
	c.apply(strings.ReplaceAll(recipe(w, "walrelay_f1"), "walrelay_f1", string(feed)))

	for round := range 2 {
		old, heir := c.nodes[round], c.nodes[1-round]
		stopLoad := old.Load()
		subscriber.Await(fmt.Sprintf("SELECT count(*) > %s + 50 FROM t", old.Exec(rowCount)), "t")
		relay.AwaitReady("")
		relay.Await("the guard has no problem", func(s admin.Status) bool { return s.Guard.Problem == "" })
		c.switchTo(1 - round)
		stopLoad()
		relay.Await("follows", func(s admin.Status) bool {
			return s.Upstream.State == "streaming" && s.Spool.Timeline == protocol.TimelineID(round+2)
		})
		heir.Insert(100)
		subscriber.AwaitEqual(heir)
		standby.AwaitEqual(heir)
		heir.Await("SELECT string_agg(slot_name, ',' ORDER BY slot_name) FROM pg_replication_slots WHERE active",
			patroniNames[round]+",walrelay,"+string(feed))
		// Nothing is left to hold WAL on the former primary.
		old.Await(slotNames, string(feed))
		old.Await(harness.SlotQuery(string(feed), fmt.Sprintf("confirmed_flush_lsn >= '%s'", heir.Insert(1))), "t")
	}

	absent.Exec("ALTER SUBSCRIPTION absent ENABLE")
	absent.AwaitEqual(c.nodes[0])
	lacks(t, subscriber.Log()+absent.Log(), "duplicate key", "did not find")
	lacks(t, relay.Log(), "is refused", "gap in", "set aside")
}

// The primary crashes with commits that the relay has and the standby lacks.
func TestEcosystemPatroniFailover(t *testing.T) {
	w := newWorld(t)
	c, relay := relayBelowPatroni(w)
	old, heir, subscriber := c.nodes[0], c.nodes[1], w.Subscriber(relay, "s")
	c.apply(recipe(w, "walrelay_f1") + "primary_start_timeout: 0\npostgresql: {use_pg_rewind: true}")
	old.Insert(100)
	subscriber.AwaitEqual(old)
	relay.AwaitReady("")

	process := func(sql string) *os.Process {
		pid, err := strconv.Atoi(old.Exec(sql))
		w.Must(err)
		process, err := os.FindProcess(pid)
		w.Must(err)
		return process
	}
	sender := process("SELECT pid FROM pg_stat_replication WHERE application_name = 'db2'")
	postmaster := process(`SELECT split_part(pg_read_file('postmaster.pid'), E'\n', 1)`)
	w.Must(sender.Signal(syscall.SIGSTOP))
	t.Cleanup(func() { _ = sender.Kill() }) // After a failure, it would keep its server from stopping.
	relay.AwaitFed(old.Insert(7))
	w.Must(errors.Join(postmaster.Signal(syscall.SIGQUIT), sender.Kill()))

	old.AwaitStreaming(heir)
	heir.Expect(rowCount, "100")
	heir.Insert(100)
	subscriber.AwaitEqual(heir)
	relay.Await("the lost commit is set aside", func(s admin.Status) bool {
		return slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool { return f.State == "set_aside" })
	})
}

func TestEcosystemPatroniBelow(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("max_connections = 100")
	heir := w.Standby(primary, "heir", "wal_keep_size = 1GB")
	relay := w.NewRelay(primary)
	relay.Conninfo = harness.Hosts(primary, heir)
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "remote")
	c := newPatroniCluster(w, recipeFor(w, "standby_cluster", relay))
	awaitAll := func(source *harness.Server, leader int) {
		t.Helper()
		end := source.Insert(1000)
		c.nodes[leader].AwaitStreaming(relay)
		c.nodes[0].AwaitEqual(source)
		c.nodes[1].AwaitEqual(source)
		relay.AwaitSlot("remote", "is in use", func(s admin.Slot) bool { return s.Active && s.FlushLSN >= end })
	}
	awaitAll(primary, 0)

	c.switchTo(1)
	awaitAll(primary, 1)

	primary.Stop()
	heir.Promote()
	awaitAll(heir, 1)

	// A member that starts asks its source for the timeline and its history, to see whether it needs a rewind.
	c.switchTo(0)
	awaitAll(heir, 0)
}
