package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// sharers are consumers of one relay, each with a twin slot that stays on the publisher.
type sharers struct {
	*harness.World
	t         *testing.T
	publisher *harness.Server
	relay     *harness.Relay
	all       map[string]*sharer
}

// sharer is a consumer that connects only to read, and confirms all that it has read.
type sharer struct {
	// options follow publication_names, and login is for the connection.
	options string
	login   []string
	at      protocol.LSN
}

func newSharers(t *testing.T, schema string, flags ...string) *sharers {
	w := newWorld(t)
	s := &sharers{World: w, t: t, all: map[string]*sharer{}}
	s.publisher = w.Publisher("autovacuum = off", "max_replication_slots = 40", "max_wal_senders = 40",
		"logical_decoding_work_mem = 64kB")
	s.publisher.Exec(schema)
	s.relay = w.Relay(s.publisher, flags...)
	return s
}

// add gives the relay a slot for the publication of the same name, or for the options that are given.
func (s *sharers) add(name, options string, login ...string) {
	s.t.Helper()
	if !strings.Contains(options, "publication_names") {
		options = fmt.Sprintf("publication_names '%s'%s", name, options)
	}
	logicalSlot(s.publisher, name)
	s.publisher.Exec(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('%s', 'direct_%[1]s')", name))
	s.all[name] = &sharer{options: options, login: login}
	c := s.start(s.relay, name, name)
	s.relay.AwaitSlot(protocol.SlotName(name), "owned", owned)
	c.Close()
}

func (s *sharers) start(e harness.Endpoint, name, slot string) *harness.Client {
	s.t.Helper()
	if e == s.relay {
		s.relay.Await("the slot is free", func(status admin.Status) bool {
			return countSlots(status, func(in admin.Slot) bool { return string(in.Name) == slot && in.Active }) == 0
		})
	} else {
		s.publisher.Await(harness.SlotQuery(slot, "active"), "f")
	}
	one := s.all[name]
	return s.ConnectLogical(e, one.login...).
		Start("SLOT %s LOGICAL %s (proto_version '1', %s)", slot, one.at, one.options)
}

// read returns what a consumer gets up to a position from where it was, and what its twin gets. It confirms both.
func (s *sharers) read(name string, end protocol.LSN) (relayed, direct *harness.Client) {
	s.t.Helper()
	relayed, direct = s.start(s.relay, name, name).ReadTo(end), s.start(s.publisher, name, "direct_"+name).ReadTo(end)
	for _, c := range []*harness.Client{relayed, direct} {
		c.Report(protocol.StandbyStatus{Write: end, Flush: end, Apply: end}, protocol.Horizon{})
	}
	s.relay.AwaitSlot(protocol.SlotName(name), "confirmed", func(slot admin.Slot) bool { return slot.FlushLSN >= end })
	relayed.Close()
	direct.Close()
	s.all[name].at = end
	return relayed, direct
}

// compare has the named consumers, or else all, read up to the present. Each must get what its twin gets, and not
// nothing.
func (s *sharers) compare(names ...string) {
	s.t.Helper()
	end := s.publisher.Flushed()
	for name := range s.all {
		if len(names) > 0 && !slices.Contains(names, name) {
			continue
		}
		relayed, direct := s.read(name, end)
		s.t.Run(name, func(t *testing.T) {
			got, want := &transcript{}, &transcript{direct: true}
			got.add(t, relayed.Changes)
			want.add(t, direct.Changes)
			got.expect(t, want)
			if strings.Trim(direct.Kinds(), "BC") == "" {
				t.Error("the direct slot has no change")
			}
		})
	}
}

// awaitGroups waits until the slots go on from one feed for each group, which has their names with spaces between.
func (s *sharers) awaitGroups(groups ...string) {
	s.t.Helper()
	slices.Sort(groups)
	s.Eventually(func() error {
		status := s.relay.Status()
		byFeed := map[protocol.SlotName][]string{}
		for _, slot := range status.Slots {
			if slot.Feed != "" {
				byFeed[slot.Feed] = append(byFeed[slot.Feed], string(slot.Name))
			}
		}
		var got []string
		for _, feed := range status.Feeds {
			held := slices.ContainsFunc(feed.Shares, func(share admin.Share) bool { return share.EndLSN != 0 })
			if names := byFeed[feed.Name]; names != nil && feed.State == "streaming" && !held {
				got = append(got, strings.Join(names, " "))
			}
		}
		slices.Sort(got)
		if !slices.Equal(got, groups) {
			return fmt.Errorf("the slots are grouped as %q, want %q: %s", got, groups, s.relay.Run("feed", "list"))
		}
		return nil
	})
}

func (s *sharers) exec(statements ...string) {
	s.t.Helper()
	for _, sql := range statements {
		s.publisher.Exec(sql)
	}
}

// splits counts the shares that have ended.
func (s *sharers) splits() int { return strings.Count(s.relay.Log(), "a share of a feed has ended") }

const twoTables = `CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE b (id int PRIMARY KEY, v text);
	CREATE PUBLICATION pa FOR TABLE a; CREATE PUBLICATION pb FOR TABLE b;`

// intoBoth is a transaction for both tables of twoTables.
const intoBoth = "INSERT INTO a SELECT count(*) FROM a; INSERT INTO b SELECT count(*) FROM b"

func TestConsumersWithDifferentPublicationsShareOneSlot(t *testing.T) {
	s := newSharers(t, twoTables+`CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE a ADD m mood;
		CREATE TABLE spans (id int PRIMARY KEY, i interval);
		CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10);
		CREATE PUBLICATION inserts FOR TABLE a, b WITH (publish = 'insert');
		CREATE PUBLICATION parts FOR TABLE parted; CREATE PUBLICATION spanned FOR TABLE spans`)
	s.add("pa", "")
	s.add("pb", ", messages 'true'")
	s.add("inserts", "", "options='-c DateStyle=ISO,DMY -c TimeZone=Asia/Tokyo'")
	s.add("parts", "")
	s.add("spanned", "", "options='-c IntervalStyle=iso_8601'")
	s.add("two", "publication_names 'pa,parts'")
	s.awaitGroups("inserts pa parts pb spanned two")
	s.exec(intoBoth, "INSERT INTO spans VALUES (0, '1 day'); INSERT INTO parted VALUES (0)")
	s.compare()
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'walrelay_f%'", "1")

	s.exec("UPDATE b SET v = 'x'; UPDATE a SET v = 'x'; INSERT INTO b VALUES (7)", "DELETE FROM a",
		"TRUNCATE a, b, parted", intoBoth, "SELECT pg_logical_emit_message(false, 'p', 'alone')",
		"SELECT pg_logical_emit_message(true, 'p', 'within'); INSERT INTO spans VALUES (1, '2 hours')",
		"CREATE TABLE high PARTITION OF parted DEFAULT", "INSERT INTO parted VALUES (1), (11)",
		"INSERT INTO a SELECT generate_series(10, 3000); INSERT INTO b VALUES (8, repeat('long', 100000))",
		"SELECT pg_replication_origin_create('o')",
		"SELECT pg_replication_origin_session_setup('o'); UPDATE a SET v = 'y' WHERE id = 10; INSERT INTO b VALUES (9)")
	s.compare()
	equal(t, "splits", s.splits(), 0)
	contains(t, s.relay.Run("feed", "list"), "pa,parts for two")
}

func TestAChangedPublicationIsExactAtItsCommit(t *testing.T) {
	s := newSharers(t, twoTables+"CREATE PUBLICATION pc FOR TABLE b")
	for _, name := range []string{"pa", "pb", "pc"} {
		s.add(name, "")
	}
	s.awaitGroups("pa pb pc")

	s.exec(intoBoth, "ALTER PUBLICATION pa ADD TABLE b", intoBoth)
	s.compare()
	equal(t, "splits", s.splits(), 1)
	s.awaitGroups("pa pb pc")

	// It is undone before the relay can look.
	s.relay.Kill()
	s.exec(intoBoth, "ALTER PUBLICATION pb ADD TABLE a", intoBoth, "ALTER PUBLICATION pb DROP TABLE a", intoBoth)
	s.relay.Start()
	s.compare()
	s.awaitGroups("pa pb pc")

	s.exec(intoBoth, "DROP PUBLICATION pc", intoBoth)
	s.compare("pa", "pb")
}
