// Package overlay shows the relay's slots and consumers to forwarded SQL, and lets the
// slot functions act on them.
//
// It rewrites only SELECTs that name one of two views or a slot function. Each gets
// the relay's state as JSON: a simple query as a constant, a prepared statement as a
// hidden parameter, which keeps it fresh. No statement is added, so pipelines,
// transactions and USE_SNAPSHOT are undisturbed, and responses need no bookkeeping.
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
	"slices"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// maxRewritten is the longest SQL that is looked at.
	maxRewritten = 1 << 20
	// maxPrepared is how many of a session's prepared statements can be rewritten at a time.
	maxPrepared = 4096

	// A prepared statement gets two more parameters: the state, and a NULL of a type
	// that no client can have use for, pg_node_tree, by which they are recognized.
	textOID, markerOID = 25, 194
)

// Overlay is one session's tunnel.Filter.
type Overlay struct {
	registry *slots.Registry
	client   *slots.Client
	rights   rightsCache

	// prepared has what each rewritten statement needs. Only Request uses it.
	prepared map[string]needs
	// active says that something was rewritten. Until then responses are not looked at.
	active          atomic.Bool
	backslashQuotes atomic.Bool
	// failing says that the client has the relay's error, and gets no more of that
	// command. hasTemporary says that it may own slots. Only Response uses them.
	failing, hasTemporary bool
}

// New returns an overlay for a session. dialer opens another like it, and parameters
// are its ParameterStatus values. replication says that the role is known to have that right.
func New(registry *slots.Registry, client *slots.Client, dialer *upstream.Dialer, parameters map[string]string, replication bool) *Overlay {
	o := &Overlay{registry: registry, client: client, rights: rightsCache{dialer: dialer, replication: replication}, prepared: map[string]needs{}}
	o.backslashQuotes.Store(parameters["standard_conforming_strings"] == "off")
	return o
}

// Request rewrites a client's message. A malformed one is left for the server to refuse.
func (o *Overlay) Request(ctx context.Context, m protocol.Message) protocol.Message {
	switch m.Type {
	case protocol.MsgQuery:
		if !mayMatter(m.Body) {
			break
		}
		sql, err := m.Text()
		if plan := o.plan(ctx, sql); err == nil && plan != nil {
			m.Body = append([]byte(plan.apply(quoteASCII(o.state(ctx, plan.needs)))), 0)
		}
	case protocol.MsgParse:
		return o.parse(ctx, m)
	case protocol.MsgBind:
		return o.bind(ctx, m)
	case protocol.MsgClose:
		if name, isStatement := bytes.CutPrefix(m.Body, []byte("S")); isStatement {
			delete(o.prepared, string(bytes.TrimSuffix(name, []byte{0})))
		}
	default:
	}
	return m
}

// mayMatter saves most SQL from being lexed.
func mayMatter(sql []byte) bool {
	return len(sql) <= maxRewritten && bytes.Contains(bytes.ToLower(sql), []byte("replication"))
}

func (o *Overlay) plan(ctx context.Context, sql string) *plan {
	p := newPlan(sql, !o.backslashQuotes.Load(), o.registry.Dialer, o.registry.Config.Upstream.Physical,
		func() bool { return o.rights.mayReplicate(ctx) })
	if p != nil {
		o.active.Store(true)
	}
	return p
}

func (o *Overlay) parse(ctx context.Context, m protocol.Message) protocol.Message {
	name, _, _ := bytes.Cut(m.Body, []byte{0})
	delete(o.prepared, string(name))
	var parse pgproto3.Parse
	if !mayMatter(m.Body) || len(o.prepared) >= maxPrepared || parse.Decode(m.Body) != nil {
		return m
	}
	plan := o.plan(ctx, parse.Query)
	if plan == nil {
		return m
	}
	count := max(len(parse.ParameterOIDs), plan.parameters)
	parse.Query = plan.apply(fmt.Sprint("$", count+1))
	parse.ParameterOIDs = append(append(parse.ParameterOIDs, make([]uint32, count-len(parse.ParameterOIDs))...), textOID, markerOID)
	rewritten, ok := encode(&parse)
	if !ok {
		return m
	}
	o.prepared[parse.Name] = plan.needs
	return rewritten
}

func (o *Overlay) bind(ctx context.Context, m protocol.Message) protocol.Message {
	_, rest, _ := bytes.Cut(m.Body, []byte{0})
	name, _, _ := bytes.Cut(rest, []byte{0})
	var bind pgproto3.Bind
	needs, rewritten := o.prepared[string(name)]
	if !rewritten || bind.Decode(m.Body) != nil {
		return m
	}
	// No format, or a single one, stands for all parameters.
	if formats := bind.ParameterFormatCodes; len(formats) <= 1 {
		bind.ParameterFormatCodes = slices.Repeat(append(formats, pgproto3.TextFormat)[:1], len(bind.Parameters))
	}
	bind.ParameterFormatCodes = append(bind.ParameterFormatCodes, pgproto3.TextFormat, pgproto3.TextFormat)
	bind.Parameters = append(bind.Parameters, []byte(o.state(ctx, needs)), nil)
	if extended, ok := encode(&bind); ok {
		return extended
	}
	return m
}

// encode fails only for too many parameters.
func encode(m pgproto3.Message) (protocol.Message, bool) {
	frame, err := m.Encode(nil)
	if err != nil {
		return protocol.Message{}, false
	}
	return protocol.Message{Type: protocol.MessageType(frame[0]), Body: frame[5:]}, true
}

// Response hides the traces of a rewrite from the client, and acts on calls.
func (o *Overlay) Response(ctx context.Context, m protocol.Message) (_ protocol.Message, keep bool) {
	if value, found := bytes.CutPrefix(m.Body, []byte("standard_conforming_strings\x00")); found && m.Type == protocol.MsgParameterStatus {
		o.backslashQuotes.Store(bytes.HasPrefix(value, []byte("off")))
	}
	if !o.active.Load() {
		return m, true
	}
	switch m.Type {
	case protocol.MsgReadyForQuery:
		o.failing = false
	case protocol.MsgParameterStatus:
		return m, true
	case protocol.MsgErrorResponse:
		if o.hasTemporary {
			o.registry.DropTemporary(o.client) // As PostgreSQL does.
		}
	case protocol.MsgParameterDescription:
		if n := len(m.Body); n >= 10 && binary.BigEndian.Uint32(m.Body[n-4:]) == markerOID {
			m.Body = append(binary.BigEndian.AppendUint16(nil, binary.BigEndian.Uint16(m.Body)-2), m.Body[2:n-8]...)
		}
	case protocol.MsgNoticeResponse:
		c, found := parseCall(protocol.ParseError(m.Body), o.registry.Dialer.Name())
		if !found || o.failing {
			break
		}
		err := o.act(ctx, c)
		if err == nil {
			return m, false
		}
		o.failing = true
		return protocol.Message{Type: protocol.MsgErrorResponse, Body: protocol.Describe(err).Append(nil)[5:]}, true
	default:
	}
	return m, !o.failing
}

// quoteASCII makes a constant that reads the same under any encoding and setting.
func quoteASCII(text string) string {
	return "E'" + strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(text) + "'"
}
