package integration

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// secondTimeline returns a promoted server, a relay that followed it there, and the switch point.
func secondTimeline(w *harness.World) (*harness.Server, *harness.Relay, protocol.LSN) {
	old := w.Primary("wal_keep_size = 1GB")
	server := w.Standby(old, "")
	relay := w.Relay(server)
	old.WriteSegments(2)
	old.Stop()
	server.Promote()
	relay.AwaitDurable(server.WriteSegments(1))
	return server, relay, server.LSN(`SELECT split_part(pg_read_file('pg_wal/00000002.history'), E'\t', 2)`)
}

// movingLSN matches a position in a row, where two servers may rightly differ.
var movingLSN = regexp.MustCompile(`\|[0-9A-F]+/[0-9A-F]{2,}\|`)

// converse runs each command, and ends any stream as a client would.
func converse(c *harness.Client, commands []string) (answers []string) {
	for _, command := range commands {
		answer := c.Run("%s", command)
		if answer == "copy both" {
			if !strings.Contains(command, "TIMELINE") {
				c.Send(&pgproto3.CopyDone{})
			}
			next := c.Next()
			if next == "copy done" && strings.Contains(command, "TIMELINE") {
				c.Send(&pgproto3.CopyDone{})
			}
			answer += "; " + next + "; " + c.Read()
		}
		answers = append(answers, movingLSN.ReplaceAllString(answer, "|LSN|"))
	}
	return answers
}

func TestCommandsAnswerAsPostgreSQLDoes(t *testing.T) {
	w := newWorld(t)
	server, relay, fork := secondTimeline(w)
	commands := []string{
		"IDENTIFY_SYSTEM", "IDENTIFY_SYSTEM;", "  IDENTIFY_SYSTEM  ", "IDENTIFY_SYSTEM x", "identify_system", "", "SELECT 1",
		"SHOW wal_segment_size", "SHOW data_directory_mode", "SHOW server_version", `SHOW "wal_level"`, "SHOW DateStyle",
		"SHOW wal_sender_timeout", "SHOW",
		"TIMELINE_HISTORY 2", "TIMELINE_HISTORY 1", "TIMELINE_HISTORY 9", "TIMELINE_HISTORY 0", "TIMELINE_HISTORY x",
		"CREATE_REPLICATION_SLOT a PHYSICAL", `CREATE_REPLICATION_SLOT "a" PHYSICAL`,
		"CREATE_REPLICATION_SLOT B PHYSICAL RESERVE_WAL",
		`CREATE_REPLICATION_SLOT "Bad" PHYSICAL`, "CREATE_REPLICATION_SLOT c", "CREATE_REPLICATION_SLOT walrelay PHYSICAL",
		"CREATE_REPLICATION_SLOT c PHYSICAL RESERVE_WAL RESERVE_WAL", "CREATE_REPLICATION_SLOT l LOGICAL pgoutput",
		"CREATE_REPLICATION_SLOT tmp TEMPORARY PHYSICAL", "DROP_REPLICATION_SLOT tmp", "DROP_REPLICATION_SLOT tmp",
		// Any error drops a session's temporary slots.
		"CREATE_REPLICATION_SLOT tmp TEMPORARY PHYSICAL", "SELECT 1", "DROP_REPLICATION_SLOT tmp",
		"DROP_REPLICATION_SLOT walrelay", "DROP_REPLICATION_SLOT absent WAIT",
		fmt.Sprint("START_REPLICATION ", fork), fmt.Sprint("START_REPLICATION SLOT b PHYSICAL ", fork),
		fmt.Sprint("START_REPLICATION SLOT absent ", fork), fmt.Sprint("START_REPLICATION SLOT walrelay ", fork),
		fmt.Sprintf("START_REPLICATION %s TIMELINE 1", segment.Floor(fork)-8),
		fmt.Sprintf("START_REPLICATION %s TIMELINE 1", fork),
		fmt.Sprintf("START_REPLICATION %s TIMELINE 1", fork+8),
		fmt.Sprintf("START_REPLICATION %s TIMELINE 2", segment.Floor(fork)-8),
		fmt.Sprintf("START_REPLICATION %s TIMELINE 3", fork), "START_REPLICATION 0/8 TIMELINE 1",
		"START_REPLICATION 9/0 TIMELINE 2",
		"START_REPLICATION 0/0 TIMELINE 0", "START_REPLICATION", "START_REPLICATION SLOT b LOGICAL 0/0",
	}
	if site.Version >= 15 {
		commands = append(commands, "READ_REPLICATION_SLOT a", "READ_REPLICATION_SLOT absent",
			"CREATE_REPLICATION_SLOT c TEMPORARY PHYSICAL (RESERVE_WAL)", "READ_REPLICATION_SLOT c",
			"CREATE_REPLICATION_SLOT d TEMPORARY PHYSICAL ( RESERVE_WAL false )", "READ_REPLICATION_SLOT d",
			"CREATE_REPLICATION_SLOT e PHYSICAL (NONSENSE)", "CREATE_REPLICATION_SLOT e PHYSICAL (RESERVE_WAL 'maybe')")
	}
	if site.Version >= 17 {
		commands = append(commands, "ALTER_REPLICATION_SLOT a (FAILOVER true)",
			"ALTER_REPLICATION_SLOT absent (FAILOVER true)")
	}
	commands = append(commands, "DROP_REPLICATION_SLOT a", "DROP_REPLICATION_SLOT b WAIT")
	forwarded := []string{"SHOW max_connections", "SHOW no_such_setting", "BASE_BACKUP (NONSENSE)"}
	direct := w.Connect(server, "application_name=same")
	want := converse(direct, append(commands, forwarded...))
	compare := func(when string, commands []string) {
		c := w.Connect(relay, "application_name=same")
		if !maps.Equal(c.ParameterStatuses, direct.ParameterStatuses) {
			t.Errorf("parameters %s:\n got %v\nwant %v", when, c.ParameterStatuses, direct.ParameterStatuses)
		}
		for i, got := range converse(c, commands) {
			equal(t, fmt.Sprintf("%q %s", commands[i], when), got, want[i])
		}
	}

	relay.Stop()
	relay.Start()
	relay.AwaitState("streaming")
	compare("with the upstream up", append(commands, forwarded...))
	server.Stop()
	relay.Kill()
	relay.Start()
	for i, command := range commands {
		// The upstream may have a slot that the relay lacks.
		if want[i] == "ERROR 42704; ready" && strings.Contains(command, "SLOT") || command == "READ_REPLICATION_SLOT absent" {
			want[i] = "ERROR 08006; ready"
		}
	}
	compare("with the upstream down", commands)
	equal(t, "a forwarded command", w.Connect(relay).Run("BASE_BACKUP"), "ERROR 08006; ready")
}

func TestStreamsCarryThePrimarysBytes(t *testing.T) {
	w := newWorld(t)
	server, relay, fork := secondTimeline(w)
	end := server.Insert(20_000)
	// The first lies before the spool's start. None needs to be the start of a record or a page.
	for _, c := range []struct {
		from, to protocol.LSN
		timeline int
	}{{relay.Status().Spool.StartLSN - 12345, fork, 1}, {segment.Floor(fork), end, 2}, {end - 77, end, 2}} {
		var got [2][]byte
		for i, source := range []harness.Endpoint{server, relay} {
			client := w.Connect(source).Start("%s TIMELINE %d", c.from, c.timeline)
			client.ReadUntil(func() bool { return len(client.WAL) >= int(c.to-c.from) })
			got[i] = client.WAL[:c.to-c.from]
		}
		if !bytes.Equal(got[0], got[1]) {
			t.Errorf("the WAL from %s on timeline %d differs", c.from, c.timeline)
		}
	}
}

// sameOnBoth runs a scenario against a primary and against a relay, and expects the same result.
func sameOnBoth(t *testing.T, scenarios map[string]func(*harness.World, harness.Endpoint, protocol.LSN) string) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	for name, scenario := range scenarios {
		got := scenario(w, relay, primary.Flushed())
		equal(t, name, got, scenario(w, primary, primary.Flushed()))
	}
}

func startup(version uint32, parameters ...string) *pgproto3.StartupMessage {
	m := &pgproto3.StartupMessage{
		ProtocolVersion: version, Parameters: map[string]string{"user": harness.Role, "replication": "true"},
	}
	for i := 0; i < len(parameters); i += 2 {
		m.Parameters[parameters[i]] = parameters[i+1]
	}
	return m
}

func TestStartUpGoesAsOnPostgreSQL(t *testing.T) {
	greeting := func(m *pgproto3.StartupMessage) func(*harness.World, harness.Endpoint, protocol.LSN) string {
		return func(w *harness.World, e harness.Endpoint, _ protocol.LSN) string {
			c := w.Dial(e)
			c.Send(m)
			return c.Read()
		}
	}
	login := func(options string) func(*harness.World, harness.Endpoint, protocol.LSN) string {
		return func(w *harness.World, e harness.Endpoint, _ protocol.LSN) string {
			c, err := w.TryConnect(e, options)
			if err != nil {
				return refusal(err)
			}
			return fmt.Sprint(len(c.SecretKey), c.Run("SHOW wal_sender_timeout"))
		}
	}
	sameOnBoth(t, map[string]func(*harness.World, harness.Endpoint, protocol.LSN) string{
		"protocol 3.0":         greeting(startup(3 << 16)),
		"protocol 3.2":         greeting(startup(3<<16 | 2)),
		"protocol 3.99":        greeting(startup(3<<16 | 99)),
		"protocol 4.0":         greeting(startup(4 << 16)),
		"an extension":         greeting(startup(3<<16, "_pq_.x", "y")),
		"no user":              greeting(startup(3<<16, "user", "")),
		"bad replication mode": greeting(startup(3<<16, "replication", "perhaps")),
		"TLS preferred":        login("sslmode=prefer"),
		"replication=on":       login("replication=on"),
		"the long cancel key":  login("max_protocol_version=3.2"),
		"its own timeout":      login("options='-c wal_sender_timeout=90000'"),
		"a wrong password":     login("password=wrong"),
		"an unknown role":      login("user=nobody"),
	})
}

// refusal returns the SQLSTATE of a failed login.
func refusal(err error) string {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return e.Code
	}
	return fmt.Sprint(err)
}

func TestSessionsGoAsOnPostgreSQL(t *testing.T) {
	sameOnBoth(t, map[string]func(*harness.World, harness.Endpoint, protocol.LSN) string{
		"cancel a stream": func(w *harness.World, e harness.Endpoint, end protocol.LSN) string {
			c := w.Connect(e).Start("%s", end)
			c.Cancel(e, []byte("nope"))
			c.Report(protocol.StandbyStatus{}, protocol.Horizon{}) // The stream goes on.
			c.Cancel(e, c.SecretKey)
			return c.Read() + c.Run("SHOW wal_level")
		},
		"a slot in use": func(w *harness.World, e harness.Endpoint, end protocol.LSN) string {
			user, other := w.Connect(e), w.Connect(e)
			user.Run("CREATE_REPLICATION_SLOT busy PHYSICAL")
			user.Start("SLOT busy %s", end)
			refused := other.Run("START_REPLICATION SLOT busy %s", end) + other.Run("DROP_REPLICATION_SLOT busy")
			other.Send(&pgproto3.Query{String: "DROP_REPLICATION_SLOT busy WAIT"})
			user.Report(protocol.StandbyStatus{}, protocol.Horizon{})
			user.Close()
			return refused + other.Read() + other.Run("DROP_REPLICATION_SLOT busy")
		},
		"another's temporary slot": func(w *harness.World, e harness.Endpoint, end protocol.LSN) string {
			owner, other := w.Connect(e), w.Connect(e)
			owner.Run("CREATE_REPLICATION_SLOT mine TEMPORARY PHYSICAL")
			refused := other.Run("START_REPLICATION SLOT mine %s", end) + other.Run("DROP_REPLICATION_SLOT mine")
			owner.Close()
			return refused + other.Run("DROP_REPLICATION_SLOT mine WAIT")
		},
		"a silent client": func(w *harness.World, e harness.Endpoint, end protocol.LSN) string {
			c := w.Connect(e, "options='-c wal_sender_timeout=2s'").Start("%s", end)
			return fmt.Sprint(c.Next(), len(c.Keepalives), len(c.Keepalives) > 0 && c.Keepalives[0].ReplyRequested)
		},
		"the extended protocol": func(w *harness.World, e harness.Endpoint, _ protocol.LSN) string {
			c := w.Connect(e)
			c.Send(&pgproto3.Parse{Query: "IDENTIFY_SYSTEM"}, &pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Sync{})
			return c.Read() + c.Run("SHOW wal_level")
		},
		"copy messages out of turn": func(w *harness.World, e harness.Endpoint, _ protocol.LSN) string {
			c := w.Connect(e)
			c.Send(&pgproto3.CopyData{Data: []byte("x")}, &pgproto3.CopyDone{})
			return c.Run("SHOW wal_level")
		},
	})
}

func TestCancelInterruptsAWait(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	streamFrom(w, relay, "here")
	direct := w.Connect(primary)
	direct.Run("CREATE_REPLICATION_SLOT there PHYSICAL")
	direct.Start("SLOT there %s", primary.Flushed())

	for _, slot := range []string{"here", "there"} {
		c, answer := w.Connect(relay), make(chan string, 1)
		go func() { answer <- c.Run("DROP_REPLICATION_SLOT %s WAIT", slot) }()
		if slot == "there" {
			primary.Await("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ReplicationSlotDrop'", "1")
		}
		// A request that comes before the command has no effect.
		w.Until("an answer", func() bool { c.Cancel(relay, c.SecretKey); return len(answer) > 0 })
		equal(t, "waiting for "+slot, <-answer, "ERROR 57014; ready")
	}
	primary.Await("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ReplicationSlotDrop'", "0")
	primary.Expect(slotNames, "there,walrelay")
}

// The relay asks an open upstream session for its settings. That answer must not be left for the next command to get.
func TestCancelDoesNotLeaveAnUpstreamSessionInMidCommand(t *testing.T) {
	w := newWorld(t)
	link := w.Link(w.Publisher())
	relay := w.Relay(link)
	c, asked := w.Connect(relay, "replication=database dbname=postgres"), make(chan struct{}, 1)
	c.Run("CREATE_REPLICATION_SLOT s LOGICAL pgoutput")
	link.Intercept("pg_catalog.pg_settings", false, func() { asked <- struct{}{} })
	c.Send(&pgproto3.Query{String: "START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'p')"})
	w.Until("the relay's query", func() bool { return len(asked) > 0 })
	c.Cancel(relay, c.SecretKey)
	equal(t, "the answer", c.Read(), "FATAL 57014; closed")
}

func TestACommandThatTheUpstreamDoesNotReadHoldsUpNoShutdown(t *testing.T) {
	w := newWorld(t)
	link := w.Link(w.Publisher())
	relay := w.Relay(link)
	c, stalled := w.Connect(relay, "replication=database dbname=postgres"), make(chan struct{}, 1)
	link.Intercept("more than sockets hold", false, func() { stalled <- struct{}{} })
	c.Send(&pgproto3.Query{String: "SELECT 'more than sockets hold" + strings.Repeat(" ", 48<<20) + "'"})
	w.Until("the command's start", func() bool { return len(stalled) > 0 })
	relay.Stop()
	equal(t, "the answer", c.Read(), "FATAL 57P01; closed")
}

func TestStartPastTheSpoolsEndWaitsForWhatTheUpstreamHas(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	link := w.Link(primary)
	relay := w.Relay(link)
	link.Stall()
	start, end := primary.WriteSegments(2), primary.Insert(10)

	c := w.Connect(relay).Start("%s", start)
	c.Report(protocol.StandbyStatus{}, protocol.Horizon{})
	link.Switch(primary)

	c.ReadUntil(func() bool { return len(c.WAL) >= int(end-start) })
}

func TestBadMessagesEndOnlyTheirConnection(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	standby := w.Standby(relay, "s1")
	const receiver = "SELECT pid FROM pg_stat_wal_receiver"
	pid := standby.Exec(receiver)
	fresh := func() *harness.Client { return w.Dial(relay) }
	challenged := func() *harness.Client {
		c := fresh()
		c.Send(startup(3 << 16))
		c.Read()
		return c
	}
	idle := func() *harness.Client { return w.Connect(relay) }
	streaming := func() *harness.Client { return streamFrom(w, relay, "") }
	status := protocol.StandbyStatus{}.Append(nil, time.Now())

	for _, c := range []struct {
		name    string
		connect func() *harness.Client
		bytes   string
	}{
		{"HTTP", fresh, "GET / HTTP/1.1\r\n\r\n"},
		{"empty start-up", fresh, "\x00\x00\x00\x04"},
		{"unterminated start-up", fresh, "\x00\x00\x00\x0c\x00\x03\x00\x00user"},
		{"short cancel request", fresh, "\x00\x00\x00\x0c\x04\xd2\x16\x2e1234"},
		{"query for a password", challenged, "Q\x00\x00\x00\x05\x00"},
		{"empty SASL response", challenged, "p\x00\x00\x00\x04"},
		{"SASL response without length", challenged, "p\x00\x00\x00\x12SCRAM-SHA-256\x00"},
		{"garbled SCRAM", challenged, "p\x00\x00\x00\x17SCRAM-SHA-256\x00\x00\x00\x00\x01x"},
		{"oversized before login", challenged, "p\x00\x01\x00\x00"},
		{"oversized query", idle, "Q\x7f\xff\xff\xff"},
		{"negative length", idle, "Q\xff\xff\xff\xff"},
		{"length too small", idle, "Q\x00\x00\x00\x01"},
		{"unterminated query", idle, "Q\x00\x00\x00\x05x"},
		{"unknown type", idle, "?\x00\x00\x00\x04"},
		{"empty copy data", streaming, "d\x00\x00\x00\x04"},
		{"short status", streaming, "d\x00\x00\x00\x07r12"},
		{"short feedback", streaming, "d\x00\x00\x00\x07h12"},
		{"query in a stream", streaming, string(status) + "Q\x00\x00\x00\x05\x00"},
		{"oversized in a stream", streaming, "d\x40\x00\x00\x00"},
	} {
		client := c.connect()
		client.Write([]byte(c.bytes))
		equal(t, c.name, client.Read(), "FATAL 08P01; closed")
	}

	primary.Insert(10)
	standby.AwaitEqual(primary)
	standby.Expect(receiver, pid)
	relay.Await("only the standby", func(s admin.Status) bool { return len(s.Consumers) == 1 })
}

func TestConnectionLimit(t *testing.T) {
	w := newWorld(t)
	relay := w.Relay(w.Primary(), "--consumer-max-connections", "2")
	first, second := streamFrom(w, relay, ""), w.Connect(relay)

	_, err := w.TryConnect(relay)
	equal(t, "one too many", refusal(err), "53300")
	first.Cancel(relay, first.SecretKey)
	equal(t, "a cancel request when full", first.Read(), "ERROR 57014; ready")
	second.Close()
	w.Until("room again", func() bool { _, err := w.TryConnect(relay); return err == nil })
}
