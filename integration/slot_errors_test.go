package integration

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// The same commands fail directly on the publisher's slots, and through the relay on the relay's slots. Each side has a
// logical slot NAME_l, a physical one NAME_p, one that reserves no WAL, two that are in use and two that are lost.
func TestErrorsOnSlotsHavePostgreSQLsCodesAndWords(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE DATABASE other")
	relay := w.Relay(publisher, "--config", w.File("relay.toml",
		"[[slot]]\nname = '*_lost_*'\nmax_size = '1MB'\nwhen_full = 'evict'\n"))
	// The primary may invalidate this slot's feed too, so the other slots must not share it.
	takenOver(w, publisher, relay, "relayed_lost_l", "binary 'true'")
	relay.Run("slot", "create", "relayed_lost_p")
	logicalSlot(publisher, "direct_lost_l")
	original(publisher, "direct_lost_p")
	w.Until("the relay's slots are lost", func() bool { // The spool counts only what has left its memtables.
		publisher.Exec("INSERT INTO t (v) SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 100000)")
		relay.AwaitDurable(publisher.Flushed())
		return !slices.ContainsFunc(relay.Status().Slots, func(s admin.Slot) bool { return s.State != admin.Invalidated })
	})
	publisher.Configure("max_slot_wal_keep_size = 4MB")
	w.Until("the direct slots are lost", func() bool {
		end := publisher.WriteSegments(1)
		relay.AwaitDurable(end)
		publisher.Await(relaySlot("restart_lsn >= '%s'", end), "t")
		publisher.Exec("CHECKPOINT")
		return publisher.Exec(slotNames+" WHERE wal_status = 'lost' AND slot_name ~ 'direct'") ==
			"direct_lost_l,direct_lost_p"
	})
	publisher.Configure("max_slot_wal_keep_size = -1")
	for _, name := range []string{"l", "busy_l"} {
		takenOver(w, publisher, relay, "relayed_"+name)
		logicalSlot(publisher, "direct_"+name)
	}
	logicalSlot(publisher, "elsewhere")
	w.ConnectLogical(publisher).StartChanges("elsewhere", 0)

	const options = "(proto_version '1', publication_names 'p')"
	start := func(slot, options string) string { return "START_REPLICATION SLOT " + slot + " LOGICAL 0/0 " + options }
	commands := []string{
		"CREATE_REPLICATION_SLOT NAME_p PHYSICAL", "CREATE_REPLICATION_SLOT NAME_l LOGICAL pgoutput",
		`CREATE_REPLICATION_SLOT "Bad" PHYSICAL`, `CREATE_REPLICATION_SLOT "Bad" LOGICAL pgoutput`,
		"CREATE_REPLICATION_SLOT NAME_x PHYSICAL RESERVE_WAL RESERVE_WAL",
		"DROP_REPLICATION_SLOT absent", "DROP_REPLICATION_SLOT NAME_busy_l", "DROP_REPLICATION_SLOT NAME_busy_p",
		"START_REPLICATION SLOT absent END", "START_REPLICATION SLOT NAME_l END", "START_REPLICATION SLOT NAME_busy_p END",
		"START_REPLICATION SLOT NAME_busy_l END", "START_REPLICATION SLOT elsewhere END",
		"START_REPLICATION SLOT NAME_p END TIMELINE 7",
		start("absent", options), start("NAME_p", options), start("NAME_busy_l", options), start("NAME_busy_p", options),
		start("elsewhere", options), start("NAME_lost_l", options),
		start("NAME_l", ""), start("NAME_l", "(proto_version '1')"), start("NAME_l", "(publication_names 'p')"),
		start("NAME_l", "(proto_version '0', publication_names 'p')"),
		start("NAME_l", "(proto_version '9', publication_names 'p')"),
		start("NAME_l", "(proto_version 'x')"), start("NAME_l", "(proto_version '99999999999')"),
		start("NAME_l", "(proto_version '1', proto_version '1')"),
		start("NAME_l", "(proto_version '1', publication_names '\"')"),
	}
	for _, option := range []string{
		"nonsense 'x'", "binary 'maybe'", "messages '2'", "streaming 'on'", "streaming 'parallel'", "streaming 'maybe'",
		"two_phase 'on'", "origin 'some'",
	} {
		commands = append(commands, start("NAME_l", "(proto_version '1', publication_names 'p', "+option+")"))
	}
	if site.Version >= 15 {
		commands = append(commands, "READ_REPLICATION_SLOT NAME_l", "CREATE_REPLICATION_SLOT NAME_x PHYSICAL (NONSENSE)",
			"CREATE_REPLICATION_SLOT NAME_x PHYSICAL (RESERVE_WAL 'maybe')")
	}
	if site.Version >= 17 {
		for _, rest := range []string{
			"absent (FAILOVER)", "NAME_p (FAILOVER)", "NAME_l (NONSENSE)", "NAME_p (NONSENSE)",
			"NAME_l (FAILOVER 'maybe')", "NAME_l (FAILOVER false, FAILOVER false)", "NAME_lost_l (FAILOVER)",
		} {
			commands = append(commands, "ALTER_REPLICATION_SLOT "+rest)
		}
	}
	if site.Version >= 18 {
		commands = append(commands, "START_REPLICATION SLOT NAME_lost_p END")
	}
	calls := []string{
		"pg_create_physical_replication_slot('NAME_l')", "pg_create_logical_replication_slot('NAME_p', 'pgoutput')",
		"pg_create_physical_replication_slot('')", "pg_create_physical_replication_slot('Bad')",
		"pg_drop_replication_slot('absent')", "pg_drop_replication_slot('NAME_busy_l')",
		"pg_copy_physical_replication_slot('NAME_l', 'NAME_x')", "pg_copy_logical_replication_slot('NAME_p', 'NAME_x')",
		"pg_copy_physical_replication_slot('NAME_none', 'NAME_x')", "pg_copy_logical_replication_slot('NAME_l', 'NAME_p')",
		"pg_copy_logical_replication_slot('NAME_l', 'Bad')", "pg_copy_logical_replication_slot('absent', 'NAME_p')",
		"pg_copy_logical_replication_slot('NAME_p', 'NAME_l')", "pg_copy_logical_replication_slot('NAME_lost_l', 'NAME_x')",
		"pg_copy_physical_replication_slot('NAME_lost_p', 'NAME_x')",
		"pg_replication_slot_advance('NAME_l', '0/1')", "pg_replication_slot_advance('NAME_p', '0/1')",
		"pg_replication_slot_advance('NAME_l', '0/0')", "pg_replication_slot_advance('NAME_none', 'END')",
		"pg_replication_slot_advance('NAME_busy_p', 'END')", "pg_replication_slot_advance('NAME_lost_l', 'END')",
		"pg_replication_slot_advance('NAME_lost_p', 'END')",
		peekAt("absent", "NULL, NULL"), peekAt("NAME_p", "NULL, NULL"), peekAt("NAME_busy_l", "NULL, NULL"),
		peekAt("NAME_lost_l", "NULL, NULL"), "pg_logical_slot_get_changes(NULL, NULL, NULL)",
	}
	end := publisher.Flushed()
	relay.AwaitDurable(end)
	position := regexp.MustCompile(`minimum is [0-9A-F/]+`)

	talk := func(source harness.Endpoint, side string) (lines []string) {
		session, other := w.Login(source), w.Login(source, "dbname=other")
		expand := strings.NewReplacer("NAME", side, "END", end.String()).Replace
		_, err := session.Try(expand("SELECT pg_create_physical_replication_slot('NAME_p', true), " +
			"pg_create_physical_replication_slot('NAME_busy_p', true), pg_create_physical_replication_slot('NAME_none')"))
		w.Must(err)
		busy := w.ConnectLogical(source).StartChanges(side+"_busy_l", 0)
		hide := strings.NewReplacer(side, "NAME",
			fmt.Sprint("PID ", busy.PID), "PID of the logical stream",
			fmt.Sprint("PID ", w.Connect(source).Start("SLOT %s_busy_p %s", side, end).PID), "PID of the physical stream",
		).Replace
		note := func(command, answer string) {
			lines = append(lines, command+": "+position.ReplaceAllString(hide(answer), "minimum is its position"))
		}
		run := func(c *harness.Client, command string) {
			answer := c.Run("%s", expand(command))
			contains(t, command+": "+answer, "ERROR")
			note(command, answer+" "+c.Error.Message)
		}
		c := w.ConnectLogical(source)
		for _, command := range commands {
			run(c, command)
		}
		run(w.ConnectLogical(source, "dbname=other"), start("NAME_l", options))
		run(w.Connect(source), start("NAME_l", options))
		run(w.Connect(source), "CREATE_REPLICATION_SLOT NAME_x LOGICAL pgoutput")
		for _, call := range calls {
			note(call, worded(session, "SELECT * FROM "+expand(call)))
		}
		for _, call := range []string{peekAt("NAME_l", "NULL, NULL"), "pg_replication_slot_advance('NAME_l', 'END')"} {
			note("in another database, "+call, worded(other, "SELECT * FROM "+expand(call)))
		}
		if site.Version >= 17 { // This command waits for a slot that is in use.
			c.Send(&pgproto3.Query{String: expand("ALTER_REPLICATION_SLOT NAME_busy_l (FAILOVER false)")})
			w.Until("the command runs", func() bool {
				return outcome(session, fmt.Sprint("SELECT state FROM pg_stat_activity WHERE pid = ", c.PID)) == "active"
			})
			busy.Close()
			note("once the slot is free", c.Read())
		}
		return lines
	}
	sameLines(t, talk(relay, "relayed"), talk(publisher, "direct"))
}
