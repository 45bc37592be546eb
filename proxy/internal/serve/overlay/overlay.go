// Package overlay shows the relay's slots and consumers to forwarded SQL, and lets the
// slot functions and the signal functions act on them.
//
// It rewrites only queries that name pg_replication_slots, pg_stat_replication, pg_stat_activity or one of those
// functions. Each such query gets the relay's state as JSON: a simple query as a constant, and
// a prepared statement as a hidden parameter, so that each execution sees the present state.
// No statement is added, so pipelines, transactions and USE_SNAPSHOT are undisturbed. The exception is a query that
// gets or peeks at the changes of a slot in the relay: see Overlay.read. SQL that
// would use those views and functions where no rewrite reaches, as in DO or in a stored
// function, is refused.
//
// A call that concerns a slot in the relay reaches the real function with a NULL name,
// so that it does nothing. The server evaluates the arguments and reports them in a
// notice, and the relay acts on that before it passes on the result.
package overlay

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/standin"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/place"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

const (
	// maxRewritten is the length in bytes of the longest SQL that is lexed. Longer SQL goes to checkLong.
	maxRewritten = 1 << 20

	// hiddenPrefix goes before a simple query that follows a hidden statement. PostgreSQL 18 leaves the transaction of
	// that statement open after a query, unless the query has several statements.
	hiddenPrefix = "SET LOCAL walrelay.hidden = on; "

	msgParseComplete, msgCloseComplete protocol.MessageType = '1', '3'

	// A rewritten prepared statement gets two more parameters. The first is the state, as text. The second is a NULL of
	// type pg_node_tree, which no client has a use for, so it identifies the pair in a ParameterDescription.
	textOID, markerOID = 25, 194
)

// Relay is what an overlay needs of the relay.
type Relay struct {
	// Dialer logs in as the relay's own role.
	Dialer   *upstream.Dialer
	Cluster  *cluster.Cluster
	Slots    *slots.Table
	Commands slots.Commands
	Placer   *place.Placer
	Mover    *move.Mover
	Room     *upkeep.RoomMaker
	StandIns *standin.Set
	Sender   *sender.Sender
	// Processes is set by the server of the sessions.
	Processes Processes
}

// Overlay is the tunnel.Filter of one session.
type Overlay struct {
	relay  Relay
	client *slots.Client
	side   sideline
	rights rightsCache
	stored *databaseCode
	// feedSlots finds the name of a feed's upstream slot in any text.
	feedSlots  *regexp.Regexp
	statements statements
	attach     func(context.Context, Attachment) (*slots.Lease, protocol.Omissions, error)
	gets       gets
	// cancelReading interrupts the latest reading of changes.
	cancelReading atomic.Pointer[context.CancelCauseFunc]
	// prefixed says that the next statement to complete is hiddenPrefix.
	prefixed atomic.Bool

	// Only Request uses these. ahead is its argument, and requestEnded is closed when its context ends. ranHidden says
	// that it has sent a hidden statement, and inBatch that the client has sent extended messages since its last Sync.
	ahead              func([]byte) error
	requestEnded       <-chan struct{}
	ranHidden, inBatch bool
	lastReading        uint64

	// defined has the functions and views that this session has created and that use slots. The keys have no schema.
	// Only Request uses it.
	defined map[object]use
	// active says that something was rewritten or refused. Until then no response is changed.
	active atomic.Bool
	// backslashQuotes says that standard_conforming_strings is off in the session.
	backslashQuotes atomic.Bool
	// failing says that the client has been sent an error of the relay's, and gets no further response to that command.
	// hasTemporary says that the client may own temporary slots in the relay. Only Response uses them.
	failing, hasTemporary bool
}

// Session describes the client's session that an overlay serves.
type Session struct {
	Client *slots.Client
	// Dialer logs in as the client, and Target says what kind of session it has.
	Dialer *upstream.Dialer
	Target upstream.Target
	// Parameters are the session's ParameterStatus values.
	Parameters map[string]string
	// Attach gives a slot in the relay to a call that gets or peeks at its changes, and says what the call has not
	// asked for.
	Attach func(context.Context, Attachment) (*slots.Lease, protocol.Omissions, error)
}

// New returns an overlay for a session. All of a relay's overlays share the stored code.
func New(relay Relay, stored *StoredCode, session Session) *Overlay {
	ordinary := upstream.Target{Mode: upstream.Ordinary, Database: session.Target.Database}
	asClient := sideline{session.Dialer.To(ordinary)}
	if session.Target.Mode == upstream.Logical { // Walsenders have a limit of their own.
		asClient = append(asClient, session.Dialer.To(upstream.Target{Mode: upstream.Logical, Database: ordinary.Database}))
	}
	o := &Overlay{
		relay: relay, client: session.Client, stored: stored.database(ordinary.Database),
		rights: rightsCache{asClient: asClient}, side: slices.Concat(asClient, sideline{relay.Dialer.To(ordinary)}),
		feedSlots:  regexp.MustCompile(`\b` + string(relay.Dialer.Name()) + `_f[0-9]+\b`),
		statements: statements{rewritten: map[string]*prepared{}}, defined: map[object]use{}, attach: session.Attach,
	}
	o.backslashQuotes.Store(session.Parameters["standard_conforming_strings"] == "off")
	return o
}

// Request rewrites a client's message. A malformed one is left for the server to refuse.
func (o *Overlay) Request(ctx context.Context, m protocol.Message, ahead func([]byte) error) protocol.Message {
	o.ahead, o.ranHidden = ahead, false
	switch m.Type {
	case protocol.MsgParse, protocol.MsgBind, protocol.MsgDescribe, protocol.MsgExecute, protocol.MsgClose:
		o.inBatch = true
	case protocol.MsgSync:
		o.inBatch = false
	default:
	}
	switch m.Type {
	case protocol.MsgQuery:
		return o.query(ctx, m)
	case protocol.MsgParse:
		return o.parse(ctx, m)
	case protocol.MsgBind:
		return o.bind(ctx, m)
	case protocol.MsgClose:
		name, isStatement := bytes.CutPrefix(m.Body, []byte("S"))
		o.statements.send(sent{kind: m.Type, name: statementName(name), named: isStatement})
	case protocol.MsgSync:
		o.statements.send(sent{kind: m.Type})
	case protocol.MsgFunctionCall:
		o.statements.send(sent{kind: protocol.MsgQuery})
	case protocol.MsgCopyDone, protocol.MsgCopyFail:
		o.statements.endCopy()
	default:
	}
	return m
}

// statementName returns the name at the start of a message's body, truncated as the server truncates it.
func statementName(body []byte) string {
	name, _, _ := bytes.Cut(body, []byte{0})
	return string(name[:min(len(name), maxNameLen)])
}

// plan decides whether SQL is forwarded as it is, rewritten or refused. prepared says that it comes from a Parse.
func (o *Overlay) plan(ctx context.Context, sql string, prepared bool) (p *plan) {
	if len(sql) > maxRewritten {
		p = &plan{findings: findings{refusal: o.checkLong(ctx, sql)}}
	} else {
		// A lexing error does not matter: the server runs nothing of a text that is not complete.
		tokens, _ := protocol.LexSQL(sql, !o.backslashQuotes.Load())
		if name, found := deallocated(tokens); found {
			o.statements.deallocate(name)
		}
		o.vacate(ctx, tokens)
		r := rewriter{
			sql: sql, tokens: tokens, dialer: o.relay.Dialer, physical: o.relay.Cluster.Physical(), prepared: prepared,
			mayRead: o.ahead != nil && (prepared || !o.inBatch),
		}
		p = r.plan()
		if p.refusal == (refusal{}) {
			p.refusal = o.checkStored(ctx, sql, p)
		}
	}
	if p.sql != "" || p.refusal != (refusal{}) {
		o.active.Store(true)
	}
	return p
}

func (o *Overlay) query(ctx context.Context, m protocol.Message) protocol.Message {
	sql, _ := m.Text() // It is empty for a malformed message.
	plan := o.plan(ctx, sql, false)
	if plan.lists && o.statements.calling() {
		plan.refusal = refusal{reason: afterCall}
	}
	switch {
	case plan.refusal != (refusal{}):
		m.Body, plan.calls = append([]byte(plan.refusal.sql()), 0), false
	case plan.sql != "":
		if plan.creates {
			o.makeRoomForSlot(ctx)
		}
		readings, err := o.read(ctx, plan.changes, bound{})
		if err != nil { // The client has the error, and lacks only a ReadyForQuery.
			o.statements.send(sent{kind: protocol.MsgSync})
			return protocol.Message{Type: protocol.MsgSync}
		}
		sql = plan.apply(protocol.QuoteText(o.state(ctx, plan.needs, readings)))
		if o.ranHidden {
			sql = hiddenPrefix + sql
			o.prefixed.Store(true)
		}
		m.Body = append([]byte(sql), 0)
	}
	o.inBatch = false
	o.statements.send(sent{kind: m.Type, calls: plan.calls})
	return m
}

func (o *Overlay) parse(ctx context.Context, m protocol.Message) protocol.Message {
	record := sent{kind: m.Type, name: statementName(m.Body), named: true}
	defer func() { o.statements.send(record) }()
	var parse pgproto3.Parse
	if parse.Decode(m.Body) != nil {
		return m
	}
	plan := o.plan(ctx, parse.Query, true)
	if plan.sql != "" && parse.Name != "" && o.statements.full() {
		plan.refusal = refusal{reason: tooManyPrepared}
	}
	if plan.refusal == (refusal{}) {
		if plan.sql == "" {
			return m
		}
		count := max(len(parse.ParameterOIDs), plan.parameters)
		parse.Query = plan.apply(fmt.Sprint("$", count+1))
		unspecified := make([]uint32, count-len(parse.ParameterOIDs))
		parse.ParameterOIDs = append(append(parse.ParameterOIDs, unspecified...), textOID, markerOID)
		if rewritten, ok := encode(&parse); ok {
			record.statement = &prepared{usage: plan.usage, changes: plan.changes, types: parse.ParameterOIDs[:count]}
			return rewritten
		}
		plan.refusal = refusal{reason: inCommand, subject: "a statement with so many parameters"}
	}
	refused, _ := encode(&pgproto3.Parse{Name: parse.Name, Query: plan.refusal.sql()})
	return refused
}

// bind adds the two hidden parameters to a Bind of a rewritten statement.
func (o *Overlay) bind(ctx context.Context, m protocol.Message) protocol.Message {
	if !o.active.Load() {
		return m
	}
	_, rest, _ := bytes.Cut(m.Body, []byte{0})
	var bind pgproto3.Bind
	used, rewritten := o.statements.find(statementName(rest))
	if !rewritten || bind.Decode(m.Body) != nil {
		return m
	}
	// No format, or a single one, stands for all parameters.
	if formats := bind.ParameterFormatCodes; len(formats) <= 1 {
		bind.ParameterFormatCodes = slices.Repeat(append(formats, pgproto3.TextFormat)[:1], len(bind.Parameters))
	}
	state := refusal{reason: afterCall}.text()
	if !used.lists || !o.statements.calling() {
		var readings map[int]reading
		if n := len(used.types); len(bind.Parameters) == n && len(bind.ParameterFormatCodes) == n {
			// After an error the server skips the Bind.
			readings, _ = o.read(ctx, used.changes, bound{used.types, bind.ParameterFormatCodes, bind.Parameters})
		}
		state = o.state(ctx, used.needs, readings)
	}
	if used.creates {
		o.makeRoomForSlot(ctx)
	}
	if used.calls {
		o.statements.send(sent{kind: m.Type, calls: true})
	}
	bind.ParameterFormatCodes = append(bind.ParameterFormatCodes, pgproto3.TextFormat, pgproto3.TextFormat)
	bind.Parameters = append(bind.Parameters, []byte(state), nil)
	if extended, ok := encode(&bind); ok {
		return extended
	}
	return m
}

// encode serializes a Parse or a Bind. It fails only if the message has too many parameters.
func encode(m pgproto3.Message) (protocol.Message, bool) {
	frame, err := m.Encode(nil)
	if err != nil {
		return protocol.Message{}, false
	}
	return protocol.Message{Type: protocol.MessageType(frame[0]), Body: frame[5:]}, true
}

// Response hides the traces of a rewrite from the client, and acts on calls.
func (o *Overlay) Response(ctx context.Context, m protocol.Message) (_ protocol.Message, keep bool) {
	value, found := bytes.CutPrefix(m.Body, []byte("standard_conforming_strings\x00"))
	if found && m.Type == protocol.MsgParameterStatus {
		o.backslashQuotes.Store(bytes.HasPrefix(value, []byte("off")))
	}
	if o.follow(m) {
		return m, false
	}
	if m.Type == protocol.MsgErrorResponse {
		m = o.explainMissing(m)
	}
	if !o.active.Load() {
		return m, true
	}
	switch m.Type {
	case protocol.MsgReadyForQuery:
		o.failing = false
		o.gets.settle(true)
		o.rights.forget()
	case protocol.MsgParameterStatus:
		return m, true
	case protocol.MsgErrorResponse:
		if o.hasTemporary {
			o.relay.Commands.DropTemporary(o.client) // As PostgreSQL does.
		}
		if refused, found := parseRefusal(protocol.ParseError(m.Body)); found {
			m = errorMessage(refused.describe())
			if refused.reason.failsChangesCall() { // Directly the query might have succeeded, with all its rows.
				o.gets.settle(false)
			}
		}
	case protocol.MsgParameterDescription:
		if n := len(m.Body); n >= 10 && binary.BigEndian.Uint32(m.Body[n-4:]) == markerOID {
			m.Body = append(binary.BigEndian.AppendUint16(nil, binary.BigEndian.Uint16(m.Body)-2), m.Body[2:n-8]...)
		}
	case protocol.MsgNoticeResponse:
		c, found := parseCall(protocol.ParseError(m.Body), o.relay.Dialer.Name())
		if !found || o.failing {
			break
		}
		err := o.act(ctx, c)
		if err == nil {
			return m, false
		}
		o.failing = true
		return errorMessage(err), true
	default:
	}
	return m, !o.failing
}

// follow learns from a response what has become of the prepared statements. hidden says that it answers a statement
// of the relay's.
func (o *Overlay) follow(m protocol.Message) (hidden bool) {
	if o.statements.takeHidden(m) {
		return true
	}
	switch m.Type {
	case protocol.MsgErrorResponse:
		o.prefixed.Store(false)
		o.statements.fail()
	case msgParseComplete:
		o.statements.complete(protocol.MsgParse)
	case msgCloseComplete:
		o.statements.complete(protocol.MsgClose)
		return o.statements.takeHidden(m)
	case protocol.MsgReadyForQuery:
		o.statements.ready()
	case protocol.MsgCommandComplete:
		if string(m.Body) == "DEALLOCATE ALL\x00" || string(m.Body) == "DISCARD ALL\x00" {
			o.statements.deallocateAll()
		}
		return o.prefixed.Swap(false)
	default:
	}
	return false
}

func errorMessage(err error) protocol.Message {
	return protocol.Message{Type: protocol.MsgErrorResponse, Body: protocol.Describe(err).Append(nil)[5:]}
}
