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

// unshared is for a test that needs a feed for each key.
const unshared = "--upstream-share=false"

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
	s := sharersIn(t, newWorld(t), schema)
	s.relay = s.Relay(s.publisher, flags...)
	return s
}

// sharersIn leaves the relay to the caller.
func sharersIn(t *testing.T, w *harness.World, schema string) *sharers {
	s := &sharers{World: w, t: t, all: map[string]*sharer{}}
	s.publisher = w.Publisher("autovacuum = off", "max_replication_slots = 40", "max_wal_senders = 40",
		"logical_decoding_work_mem = 64kB", "wal_keep_size = 1GB")
	s.publisher.Exec(schema)
	return s
}

// share adds a consumer for each of some publications, and waits until they are all on one feed.
func (s *sharers) share(names ...string) {
	s.t.Helper()
	for _, name := range names {
		s.add(name, "")
	}
	s.awaitGroups(strings.Join(names, " "))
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
		s.same(name, relayed.Changes, direct)
	}
}

func (s *sharers) same(name string, relayed []protocol.XLogData, direct *harness.Client) {
	s.t.Helper()
	s.t.Log("comparing", name)
	got, want := &transcript{}, &transcript{direct: true}
	got.add(s.t, relayed)
	want.add(s.t, direct.Changes)
	got.expect(s.t, want)
	if strings.Trim(direct.Kinds(), "BC") == "" {
		s.t.Errorf("the direct slot of %s has no change", name)
	}
}

// awaitApart waits until the feed of a slot is decoded apart for a reason, and returns the cause.
func (s *sharers) awaitApart(slot protocol.SlotName, reason string) (cause string) {
	s.t.Helper()
	s.relay.Await(fmt.Sprint(slot, " is apart for ", reason), func(status admin.Status) bool {
		return slices.ContainsFunc(status.Feeds, func(f admin.Feed) bool {
			if f.Apart != nil {
				cause = f.Apart.Cause
			}
			return slices.Contains(f.Slots, slot) && f.Apart != nil && f.Apart.Reason == reason
		})
	})
	return cause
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
