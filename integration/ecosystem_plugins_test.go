//go:build ecosystem

package integration

import (
	"fmt"
	"os"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

func TestEcosystemWal2json(t *testing.T) {
	s := newPluginScene(t, "wal2json")
	sources := map[string]harness.Endpoint{"direct": s.publisher, "relayed": s.relay}
	for name, source := range sources {
		s.Run("pg_recvlogical", "--dbname", harness.DatabaseConninfo(source), "--slot", name,
			"--create-slot", "--plugin", "wal2json")
	}
	end, output := s.publisher.Insert(3), map[string]string{}

	for name, source := range sources {
		file := s.Path(name)
		s.Run("pg_recvlogical", "--dbname", harness.DatabaseConninfo(source), "--slot", name, "--start", "--no-loop",
			"--file", file, "--endpos", end.String(), "--option", "format-version=2")
		content, err := os.ReadFile(file)
		s.Must(err)
		output[name] = string(content)
	}

	contains(t, output["relayed"], `"action":"I"`)
	equal(t, "output", output["relayed"], output["direct"])
	s.relay.AwaitSlot("relayed", "taken over", atRest)
}

func TestEcosystemWal2jsonFormat1(t *testing.T) {
	newPluginScene(t, "wal2json").expectExact(5,
		"", `"include-xids", "include-lsn" '1'`, `"include-timestamp" '1', "include-transaction" '0', "format-version" '1'`,
		`"write-in-chunks" '1'`, `"write-in-chunks" '1', "include-xids" '1', "include-timestamp" '1', "include-lsn" '1'`,
		`"pretty-print" '1', "include-origin" '1'`, `"pretty-print" '1', "include-origin" '1', "include-lsn" '1'`,
		`"pretty-print" '1', "write-in-chunks" '1', "include-timestamp" '1'`,
		`"add-tables" 'public.u', "filter-msg-prefixes" 'p', "include-pk" '1', "include-default" '1'`)
}

func TestEcosystemWal2jsonFormat2(t *testing.T) {
	const two = `"format-version" '2'`
	newPluginScene(t, "wal2json").expectExact(3,
		`"format-version"`, two+`, "include-transaction" '0'`, two+`, "include-xids" '1', "write-in-chunks" '1'`,
		two+`, "include-timestamp" '1', "include-transaction" '0'`,
		two+`, "include-lsn" '1', "include-origin" '1', "pretty-print" '1', "include-schemas" '0'`,
		two+`, "actions" 'insert,truncate', "filter-origins" '1', "include-transaction" '0', "include-types" '0'`)
}

func TestEcosystemWal2jsonInSQL(t *testing.T) {
	// The last are the options of Supabase Realtime.
	newPluginScene(t, "wal2json").expectExactInSQL(
		"", ", 'include-lsn', '1', 'include-xids', '1'", ", 'write-in-chunks', '1'",
		", 'format-version', '2'", ", 'include-pk', 'true', 'include-transaction', 'false', 'include-timestamp', 'true', "+
			"'include-type-oids', 'true', 'format-version', '2', 'actions', 'insert,update,delete', 'add-tables', 'public.t'")
}

func TestEcosystemDecoderbufsInSQL(t *testing.T) {
	newPluginScene(t, "decoderbufs").expectExactInSQL("")
}

func TestEcosystemWal2jsonChangesItsFormatBehindAGate(t *testing.T) {
	const lines = `"format-version" '2', "include-transaction" '0'`
	s := newPluginScene(t, "wal2json", "--upstream-margin", "1h")
	s.takeOver(s.relay, "s", "")
	s.takeOver(s.relay, "keeps_the_margin", "")
	s.relay.Run("slot", "pause", "s")
	x := []string{s.insert("first"), s.insert("skipped"), s.insert("last")}
	end := s.publisher.Flushed()
	c := s.start(s.relay, "s", 0, "")
	s.confirmAtGate(c, "paused", x[0])
	s.relay.Run("queue", "skip", "s", "--xid", x[1], "--force")
	c.Close()
	s.relay.Run("slot", "resume", "s")

	all := s.direct("s", 0, end, lines)
	s.expectMessages(lines, s.start(s.relay, "s", 0, lines).ReadTo(end).Changes, []protocol.XLogData{all[0], all[2]})
}

func TestEcosystemWal2jsonJudgesItsOptionsItself(t *testing.T) {
	s := newPluginScene(t, "wal2json")
	s.takeOver(s.relay, "s", "")
	s.create("stays")
	for _, options := range []string{`"add-tables" 'no_schema'`, `"actions" 'upsert'`, `"include-xids" 'perhaps'`} {
		direct, want := s.try(s.publisher, "s_direct", 0, options)
		contains(t, want, "ERROR")
		for _, slot := range []string{"s", "stays"} {
			c, got := s.try(s.relay, slot, 0, options)
			equal(t, slot+" with "+options, fmt.Sprint(got, c.Error.Message), fmt.Sprint(want, direct.Error.Message))
		}
	}
	end := s.publisher.Insert(1)
	s.expectSame(s.relay, "s", 0, end, "")
	s.expectSame(s.relay, "stays", 0, end, `"pretty-print" '1', "pretty-print" '0'`)
	s.relay.AwaitSlot("stays", "tunnelled", staysFor("options", false))
}

func TestEcosystemDecoderbufs(t *testing.T) {
	s := newPluginScene(t, "decoderbufs")
	s.expectExact(1, "", `"debug-mode" '0'`)

	s.relay.Run("slot", "pause", "s0")
	xid := s.insert("last")
	s.relay.AwaitFed(s.publisher.Flushed())
	queue := s.relay.Queue("s0")
	equal(t, "the last transaction", fmt.Sprint(queue[len(queue)-1].XID), xid)
	equal(t, "its year", fmt.Sprint(queue[len(queue)-1].CommitTime.UTC().Year()),
		s.publisher.Exec("SELECT extract(year FROM now() AT TIME ZONE 'UTC')"))
	equal(t, "the feed's warning", s.relay.Status().Feeds[0].Warning, "")
	s.create("debug")
	s.expectSame(s.relay, "debug", 0, s.publisher.Insert(1), `"debug-mode" '1'`)
	s.relay.AwaitSlot("debug", "tunnelled", staysFor("options", false))
}
