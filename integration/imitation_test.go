package integration

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// imitation holds a client's conversation twice, step by step: with a publisher, and with a relay in front of that
// publisher. Both see the same WAL, so even their positions must agree.
type imitation struct {
	*harness.World
	t               *testing.T
	publisher       *harness.Server
	relay           *harness.Relay
	direct, relayed *instance
}

// instance is one of an imitation's two clients. In its commands and answers, NAME stands for the name of its slot,
// which is also that of its publication.
type instance struct {
	*imitation
	source harness.Endpoint
	name   string
	// settings are the start-up parameters of the replication connection, which is stream.
	settings string
	stream   *harness.Client
	// seen is how many of the stream's messages receive has returned.
	seen int
	sql  *pgx.Conn
}

// imitate gives the clients' role the table t, and the right to create publications.
func imitate(t *testing.T, settings string) *imitation {
	w := newWorld(t)
	m := &imitation{World: w, t: t, publisher: w.Publisher()}
	m.publisher.Exec(fmt.Sprintf("ALTER TABLE t OWNER TO %[1]s; GRANT CREATE ON DATABASE postgres TO %[1]s; "+
		"GRANT pg_read_all_stats TO %[1]s", harness.Role))
	m.relay = w.Relay(m.publisher)
	m.direct = &instance{imitation: m, source: m.publisher, name: "cdc_direct", settings: settings}
	m.relayed = &instance{imitation: m, source: m.relay, name: "cdc_relayed", settings: settings}
	m.each((*instance).connect)
	return m
}

func (m *imitation) each(step func(*instance)) {
	m.t.Helper()
	step(m.direct)
	step(m.relayed)
}

// compare has both clients take a step, and returns what the direct one saw. The other must have seen the same.
func (m *imitation) compare(what string, step func(*instance) string) string {
	m.t.Helper()
	want := strings.ReplaceAll(step(m.direct), m.direct.name, "NAME")
	equal(m.t, what, strings.ReplaceAll(step(m.relayed), m.relayed.name, "NAME"), want)
	return want
}

// query compares the answers to SQL on the ordinary connections, which must be want. $1 is the client's name.
func (m *imitation) query(sql, want string) {
	m.t.Helper()
	equal(m.t, sql, m.compare(sql, func(c *instance) string { return c.ask(sql) }), want)
}

// command compares the answers to a command on the replication connections, which must have each of some parts.
func (m *imitation) command(command string, parts ...string) {
	m.t.Helper()
	contains(m.t, m.compare(command, func(c *instance) string { return c.run(command) }), parts...)
}

// expect compares the streams up to the publisher's present. kinds are the pgoutput types of the direct stream's
// messages. It returns those messages.
func (m *imitation) expect(kinds string) []protocol.XLogData {
	m.t.Helper()
	end, got := m.publisher.Flushed(), ""
	var messages []protocol.XLogData
	m.compare("the messages "+kinds, func(c *instance) (text string) {
		received := c.receive(end)
		for _, message := range received {
			text += fmt.Sprintf("%s %q\n", message.Start, message.Data)
			if c == m.direct {
				got, messages = got+string(message.Data[:1]), received
			}
		}
		return text
	})
	if got != kinds {
		m.t.Fatalf("the direct stream had %s, want %s", got, kinds)
	}
	return messages
}

// acknowledge has both clients report a status, and waits until both slots stand at its flush position.
func (m *imitation) acknowledge(status protocol.StandbyStatus) {
	m.t.Helper()
	m.each(func(c *instance) {
		c.stream.Write(status.Append(nil, time.Now()))
		c.await(fmt.Sprintf("SELECT confirmed_flush_lsn - '%s' FROM pg_replication_slots WHERE slot_name = $1",
			status.Flush), "0")
	})
}

// restart ends both clients without a word, restarts the relay, and connects the clients again.
func (m *imitation) restart() {
	m.t.Helper()
	m.each((*instance).hangUp)
	m.relay.Stop()
	m.relay.Start()
	m.each((*instance).connect)
}

// connect opens the client's ordinary connection and its replication connection.
func (c *instance) connect() {
	conn, err := pgx.Connect(c.t.Context(), harness.DatabaseConninfo(c.source)+" sslmode=disable")
	c.Must(err)
	c.t.Cleanup(func() { _ = conn.PgConn().Conn().Close() })
	c.sql = conn
	c.reconnect()
}

func (c *instance) reconnect() { c.stream, c.seen = c.ConnectLogical(c.source, c.settings), 0 }

// hangUp closes the replication connection, and waits until the slot is free.
func (c *instance) hangUp() {
	c.stream.Close()
	c.await("SELECT count(active_pid) FROM pg_replication_slots WHERE slot_name = $1", "0")
}

func (c *instance) named(text string) string { return strings.ReplaceAll(text, "NAME", c.name) }

// ask runs SQL as a prepared statement, and returns its rows as psql --no-align prints them, or its error.
func (c *instance) ask(sql string) string {
	var parameters [][]byte
	if strings.Contains(sql, "$1") {
		parameters = append(parameters, []byte(c.name))
	}
	result := c.sql.PgConn().ExecParams(c.t.Context(), c.named(sql), parameters, nil, nil, nil).Read()
	if result.Err != nil {
		return refusal(result.Err)
	}
	var rows []string
	for _, row := range result.Rows {
		var values []string
		for _, value := range row {
			values = append(values, string(value))
		}
		rows = append(rows, strings.Join(values, "|"))
	}
	return strings.Join(rows, "\n")
}

func (c *instance) await(sql, want string) {
	c.t.Helper()
	c.Eventually(func() error {
		if got := c.ask(sql); got != want {
			return fmt.Errorf("%s for %s: got %q, want %q", sql, c.name, got, want)
		}
		return nil
	})
}

// run sends a command on the replication connection, and returns the answer with the text of any error.
func (c *instance) run(command string) string {
	c.stream.Error.Message = ""
	return strings.TrimSpace(c.stream.Run("%s", c.named(command)) + " " + c.stream.Error.Message)
}

// createSlot runs a CREATE_REPLICATION_SLOT, and returns the name of its snapshot.
func (c *instance) createSlot(command string) (snapshot string) {
	c.t.Helper()
	answer := c.run(command)
	_, row, _ := strings.Cut(answer, "; row "+c.name+"|")
	values := strings.Split(row, "|")
	if len(values) != 3 {
		c.t.Fatalf("%s: %s", command, answer)
	}
	return values[1]
}

// countIn counts the rows of t in an exported snapshot.
func (c *instance) countIn(snapshot string) string {
	defer c.ask("COMMIT")
	return c.ask("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") + c.ask("SET TRANSACTION SNAPSHOT '"+snapshot+"'") +
		c.ask("SELECT count(*) FROM t")
}

// receive reads the stream until it has passed end, and returns the messages since its last call. It leaves out empty
// transactions, which only PostgreSQL 14 sends.
func (c *instance) receive(end protocol.LSN) (messages []protocol.XLogData) {
	c.stream.Write(protocol.StandbyStatus{ReplyRequested: true}.Append(nil, time.Now()))
	for _, m := range c.stream.ReadTo(end).Changes[c.seen:] {
		if last := len(messages) - 1; m.Data[0] == 'C' && last >= 0 && messages[last].Data[0] == 'B' {
			messages = messages[:last]
		} else {
			messages = append(messages, m)
		}
	}
	c.seen = len(c.stream.Changes)
	return messages
}

// commitLSN returns where the commit record of a Commit message begins. The message's own position is its end.
func commitLSN(commit protocol.XLogData) protocol.LSN {
	return protocol.LSN(binary.BigEndian.Uint64(commit.Data[2:]))
}
