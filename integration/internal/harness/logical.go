package harness

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// DatabaseConninfo returns a connection string that logs in to an endpoint's database postgres as Role.
func DatabaseConninfo(e Endpoint) string { return Conninfo(e) + " dbname=postgres" }

// Publisher starts a primary whose publication p has the table t.
func (w *World) Publisher(settings ...string) *Server {
	w.t.Helper()
	s := w.Primary(append([]string{"wal_level = logical"}, settings...)...)
	s.Exec("CREATE PUBLICATION p FOR TABLE t")
	return s
}

// Subscriber starts a server that subscribes to the publication p at source, and waits for the initial copy.
func (w *World) Subscriber(source Endpoint, name string, options ...string) *Server {
	w.t.Helper()
	s := w.Primary()
	s.Subscribe(source, name, "p", options...)
	return s
}

// Subscribe creates a subscription, and waits for its initial copy.
func (s *Server) Subscribe(source Endpoint, name, publications string, options ...string) {
	s.w.t.Helper()
	s.CreateSubscription(name, Conninfo(source)+" dbname="+s.Exec("SELECT current_database()"), publications, options...)
	s.AwaitCopied()
}

// CreateSubscription creates a subscription with an OID that no other in the world has.
//
// The slot of a table copy is named after that OID, the table's and the subscriber's system identifier. Copies of one
// template would agree in all three, and then drop each other's slots, after which a copy never ends.
func (s *Server) CreateSubscription(name, conninfo, publications string, options ...string) {
	s.w.t.Helper()
	s.Exec(fmt.Sprintf("BEGIN; DO $$BEGIN WHILE lo_create(0) < %d LOOP END LOOP; END$$; ROLLBACK", s.w.lastOID.Load()))
	s.Exec(fmt.Sprintf("CREATE SUBSCRIPTION %s CONNECTION '%s' PUBLICATION %s WITH (%s)",
		name, conninfo, publications, strings.Join(append(options, "enabled = true"), ", ")))
	oid, err := strconv.ParseUint(s.Exec("SELECT max(oid) FROM pg_subscription"), 10, 32)
	s.w.Must(err)
	s.w.lastOID.Store(uint32(oid))
}

// AwaitCopied waits until all tables of a subscriber's database are past their initial copy.
func (s *Server) AwaitCopied() {
	s.w.t.Helper()
	s.Await("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'", "0")
}

// Disable stops a subscription, and waits until its worker is gone.
func (s *Server) Disable(name string) {
	s.w.t.Helper()
	s.Exec("ALTER SUBSCRIPTION " + name + " DISABLE")
	s.Await(fmt.Sprintf("SELECT count(pid) FROM pg_stat_subscription WHERE subname = '%s'", name), "0")
}

// AwaitSame waits until some tables have the rows that they have on a publisher now.
func (s *Server) AwaitSame(publisher *Server, tables ...string) {
	s.w.t.Helper()
	for _, table := range tables {
		digest := "SELECT count(*), sum(hashtext(x::text)) FROM " + table + " x"
		s.Await(digest, publisher.Exec(digest))
	}
}

// ConnectLogical opens a replication connection to the database postgres.
func (w *World) ConnectLogical(e Endpoint, options ...string) *Client {
	w.t.Helper()
	return w.Connect(e, append([]string{"replication=database dbname=postgres"}, options...)...)
}

// StartChanges begins a pgoutput stream of the publication p.
func (c *Client) StartChanges(slot string, from protocol.LSN, options ...string) *Client {
	c.w.t.Helper()
	all := append([]string{"proto_version '1', publication_names 'p'"}, options...)
	return c.Start("SLOT %s LOGICAL %s (%s)", slot, from, strings.Join(all, ", "))
}

// ReadTo takes in a logical stream until it has passed all that committed before lsn.
func (c *Client) ReadTo(lsn protocol.LSN) *Client {
	c.w.t.Helper()
	c.ReadUntil(func() bool { return c.Reached() >= lsn })
	return c
}

// TryReadTo is like ReadTo, but returns false if the stream ends before it gets there.
func (c *Client) TryReadTo(lsn protocol.LSN) bool {
	for c.Reached() < lsn {
		if c.receive() != "" {
			return false
		}
	}
	return true
}

// Reached returns the position in the last keepalive, or zero if none has arrived.
func (c *Client) Reached() protocol.LSN {
	if len(c.Keepalives) == 0 {
		return 0
	}
	return c.Keepalives[len(c.Keepalives)-1].Sent
}

// Kinds returns the type byte of each pgoutput message so far, such as "BRIC" for Begin, Relation, Insert, Commit.
func (c *Client) Kinds() string {
	kinds := make([]byte, len(c.Changes))
	for i, m := range c.Changes {
		kinds[i] = m.Data[0]
	}
	return string(kinds)
}

// AwaitFeeds waits until the relay has exactly n feeds, all streaming, and returns them.
func (r *Relay) AwaitFeeds(n int) []admin.Feed {
	r.w.t.Helper()
	return LiveFeeds(r.Await(fmt.Sprint(n, " feeds"), func(s admin.Status) bool {
		feeds := LiveFeeds(s)
		return len(feeds) == n && !slices.ContainsFunc(feeds, func(f admin.Feed) bool { return f.State != "streaming" })
	}))
}

// LiveFeeds returns a relay's feeds, without those that it keeps only so that slots can be rewound.
func LiveFeeds(status admin.Status) []admin.Feed {
	return slices.DeleteFunc(slices.Clone(status.Feeds), func(f admin.Feed) bool {
		return f.State == "retired" && strings.Contains(f.Note, "can be rewound")
	})
}

// AwaitFed waits until the relay has a feed, and every feed that is neither retired nor salvaged reaches lsn.
func (r *Relay) AwaitFed(lsn protocol.LSN) {
	r.w.t.Helper()
	r.Await(fmt.Sprint("feeds reach ", lsn), func(s admin.Status) bool {
		return len(s.Feeds) > 0 && !slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool {
			return f.State != "retired" && f.State != "salvaged" && f.EndLSN < lsn
		})
	})
}

// WaitForEachRow has a subscriber wait a millisecond whenever it applies an insert or an update to a table.
func (s *Server) WaitForEachRow(table string) {
	s.w.t.Helper()
	s.Exec(fmt.Sprintf(`CREATE OR REPLACE FUNCTION wait_a_moment() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN PERFORM pg_sleep(0.001); RETURN NEW; END';
		CREATE TRIGGER wait_a_moment BEFORE INSERT OR UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION wait_a_moment();
		ALTER TABLE %[1]s ENABLE REPLICA TRIGGER wait_a_moment`, table))
}

// Parallel lets a slot's subscriber apply with several workers. It waits until the transactions that are yet to come
// may be grouped.
func (r *Relay) Parallel(slot protocol.SlotName, workers int) {
	r.w.t.Helper()
	r.Run("slot", "set", string(slot), "--parallel", strconv.Itoa(workers))
	r.AwaitSlot(slot, "free of table copies", func(s admin.Slot) bool { return s.Parallel.GroupsFromLSN != 0 })
}
