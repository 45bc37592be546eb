package lives

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// The published database has the same name in every history. A subscriber's database, subscription and slot
// all have that subscriber's name.
const (
	publishedDatabase = "published"
	directName        = "direct"
	relayedName       = "relayed"
)

// life is a history that is being played, in new databases and with a new relay.
type life struct {
	*history
	t    *testing.T
	w    *harness.World
	lane *lane
	// relay serves the relayed subscriber. hub streams from the publisher, and is relay itself without a cascade.
	relay, hub *harness.Relay

	publisher       *database
	direct, relayed *subscriber
	writers         *writers
	text            textReaders

	// step is the index of the step being played.
	step int
	// markers counts the rows of the table marker, and awaited is the one that the latest catch-up waited for.
	markers, awaited int
	result           result
}

// subscriber is a database with one subscription, which connects to source.
type subscriber struct {
	*database
	source harness.Endpoint
}

func (l *life) subscribers() []*subscriber { return []*subscriber{l.relayed, l.direct} }

// live plays the steps until one of them settles the outcome.
func (l *life) live() {
	logged := len(l.lane.subscriber.Log())
	l.begin()
	for n, s := range l.steps {
		l.step = n
		if n > 0 {
			l.writers.enter(during(n))
		}
		s.play(l)
		if l.result.outcome != undecided {
			break
		}
		if n == len(l.steps)-1 {
			l.result.outcome = equal
			break
		}
		l.writers.enter(after(n))
		commits := &l.writers.all[quickWriter].commits
		enough := commits.Load() + int64(s.dwell)
		l.w.Until("the writers' transactions", func() bool { return commits.Load() >= enough })
	}
	if l.result.outcome == equal && l.result.compared == 0 {
		l.t.Fatal("no row was compared")
	}
	if !l.t.Failed() {
		l.countStreaming(l.lane.subscriber.Log()[logged:])
		l.end()
	}
}

// countStreaming is given what the subscriber has logged during the history.
func (l *life) countStreaming(log string) {
	staged, err := strconv.Atoi(l.publisher.exec(
		"SELECT coalesce(sum(stream_txns), 0) FROM pg_stat_replication_slots WHERE slot_name ~ '^walrelay_f'"))
	l.w.Must(err)
	started := fmt.Sprintf("parallel apply worker for subscription %q has started", relayedName)
	l.result.streaming = streaming{staged: staged, workers: strings.Count(log, started)}
}

func (l *life) begin() {
	l.publisher = l.createDatabase(l.lane.publisher, publishedDatabase)
	l.publisher.exec(publisherSchema())
	flags := []string{"--auth-users-file", l.lane.usersFile}
	if l.margin != 0 {
		flags = append(flags, "--upstream-margin", fmt.Sprint(l.margin.Milliseconds(), "ms"))
	}
	l.hub = l.w.Relay(l.lane.publisher, flags...)
	l.relay = l.hub
	if l.cascaded() {
		l.relay = l.w.Relay(l.hub, "--auth-users-file", l.lane.usersFile, "--name", "leaf")
	}
	l.direct = &subscriber{database: l.createDatabase(l.lane.subscriber, directName), source: l.lane.publisher}
	l.relayed = &subscriber{database: l.createDatabase(l.lane.subscriber, relayedName), source: l.relay}
	l.onSubscribers(subscriberSchema(l.asText))
	l.beginText()
	l.writers = startWriters(database{server: l.lane.publisher, name: publishedDatabase}, l.seed)
	l.t.Cleanup(l.writers.close)
}

func (l *life) createDatabase(server *harness.Server, name string) *database {
	sql := "CREATE DATABASE " + name
	if l.w.Version >= 15 {
		sql += " STRATEGY file_copy"
	}
	server.Exec(sql)
	db := &database{w: l.w, server: server, name: name}
	l.t.Cleanup(db.close)
	return db
}

// end leaves the lane's servers as the history found them.
func (l *life) end() {
	l.writers.close()
	for _, s := range l.subscribers() {
		s.exec(fmt.Sprintf("ALTER SUBSCRIPTION %[1]s DISABLE; ALTER SUBSCRIPTION %[1]s SET (slot_name = NONE)", s.name))
		s.exec("DROP SUBSCRIPTION " + s.name)
		s.close()
		l.lane.subscriber.Exec("DROP DATABASE " + s.name + " (FORCE)")
	}
	l.relay.Stop()
	if l.cascaded() {
		l.hub.Stop()
	}
	l.publisher.await("SELECT count(pg_drop_replication_slot(slot_name)) = 0 FROM pg_replication_slots")
	l.publisher.close()
	l.lane.publisher.Exec("DROP DATABASE " + publishedDatabase + " (FORCE)")
}

func clientConninfo(source harness.Endpoint) string {
	return fmt.Sprintf("host=127.0.0.1 port=%d user=%s password=%s dbname=%s sslmode=disable",
		source.Port(), clientRole, harness.Password, publishedDatabase)
}

// subscribe creates both subscriptions, and waits until they stream.
func (l *life) subscribe(clause string) {
	for _, s := range l.subscribers() {
		s.exec(fmt.Sprintf("CREATE SUBSCRIPTION %s CONNECTION '%s' %s", s.name, clientConninfo(s.source), clause))
	}
	if outcome, cause := l.catchUp(); outcome != undecided {
		l.t.Fatalf("a new subscription does not stream: %s: %s", outcome, cause)
	}
}

func (l *life) onSubscribers(sql string) {
	for _, s := range l.subscribers() {
		s.exec(sql)
	}
}

func (l *life) alterSubscriptions(clause string) {
	for _, s := range l.subscribers() {
		s.exec("ALTER SUBSCRIPTION " + s.name + " " + clause)
	}
}

// disable stops both subscriptions, and waits until their workers are gone.
func (l *life) disable() {
	l.alterSubscriptions("DISABLE")
	l.direct.await("SELECT count(pid) = 0 FROM pg_stat_subscription")
}

// publisherSchema returns the publisher's DDL. Its column defaults are written differently under each
// parameter, and the date stays valid with day and month exchanged, so that a misread one raises no error.
func publisherSchema() string {
	return schema(`version int DEFAULT 0, secret text DEFAULT 'hidden', day date DEFAULT '2026-04-03',
		moment timestamptz DEFAULT '2026-04-03 12:00+00', bytes bytea DEFAULT '\x41ff'`)
}

func subscriberSchema(asText bool) string {
	columns := "version int, secret text, extra int, day date, moment timestamptz, bytes bytea"
	if asText {
		columns = "version int, secret text, extra int, day text, moment text, bytes text"
	}
	return schema(columns) + fmt.Sprintf(`CREATE TABLE pace (seconds float);
		CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN PERFORM pg_sleep(seconds) FROM public.pace; RETURN NEW; END';
		CREATE TRIGGER dawdle BEFORE INSERT ON %[1]s FOR EACH ROW EXECUTE FUNCTION dawdle();
		ALTER TABLE %[1]s ENABLE ALWAYS TRIGGER dawdle`, paced)
}

func schema(columns string) string {
	var sql strings.Builder
	sql.WriteString("CREATE TABLE marker (n int); ")
	for t := range table(tableCount) {
		fmt.Fprintf(&sql, "CREATE TABLE %s (id int PRIMARY KEY, epoch int, writer int, %s); ", t, columns)
	}
	return sql.String()
}
