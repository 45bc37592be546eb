package lives

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// request is what a client of pgoutput asks for.
type request struct {
	publications                []string
	messages, binary, localOnly bool
	// streaming is the value of that option, and setting a start-up option as in TimeZone=UTC. Either may be empty.
	streaming, setting string
}

func (r request) options() string {
	version := map[string]int{"": 1, "on": 2, "parallel": 4}[r.streaming]
	options := fmt.Sprintf("proto_version '%d', publication_names '%s'", version, strings.Join(r.publications, ","))
	if r.streaming != "" {
		options += ", streaming '" + r.streaming + "'"
	}
	if r.messages {
		options += ", messages 'true'"
	}
	if r.binary {
		options += ", binary 'true'"
	}
	if r.localOnly {
		options += ", origin 'none'"
	}
	return options
}

func (r request) String() string { return strings.TrimSpace("(" + r.options() + ") " + r.setting) }

// finalError is an error after which a client does not try again.
type finalError struct {
	code, text string
	// change is the position of the change that PostgreSQL could not decode, if it says so.
	change protocol.LSN
}

// invalidStream is the code of a failure that the client has found itself.
const invalidStream = "an invalid stream"

func (f *finalError) Error() string { return f.code + ": " + f.text }

// passingErrors are the SQLSTATEs of a relay that is stopping or starting, or has not noticed a disconnection yet.
var passingErrors = []string{"57P01", "57P03", "08006", "55006"}

var associatedLSN = regexp.MustCompile(`associated LSN (\S+)`)

func failureOf(m *pgproto3.ErrorResponse) error {
	if slices.Contains(passingErrors, m.Code) {
		return pgconn.ErrorResponseToPgError(m)
	}
	failure := &finalError{code: m.Code, text: m.Message + " " + m.Detail}
	if match := associatedLSN.FindStringSubmatch(m.Where); match != nil {
		failure.change, _ = protocol.ParseLSN(match[1])
	}
	return failure
}

// slotAddress says where a slot is to be found.
type slotAddress struct {
	source         harness.Endpoint
	database, name string
}

func (s slotAddress) connect(ctx context.Context, setting string) (*pgconn.PgConn, error) {
	conninfo := harness.Conninfo(s.source) + " sslmode=disable replication=database dbname=" + s.database
	if setting != "" {
		conninfo += " options='-c " + setting + "'"
	}
	return pgconn.Connect(ctx, conninfo)
}

// read adds one connection's messages to a transcript, from where that has reached. At each keepalive it calls
// reached, and confirms the position that it gets back, unless that is zero. It ends with an error or with ctx.
func (s slotAddress) read(ctx context.Context, r request, into *transcript, reached func() protocol.LSN) error {
	conn, err := s.connect(ctx, r.setting)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Conn().Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Conn().Close() })()
	frontend, assembler := conn.Frontend(), newAssembler(into)
	frontend.Send(&pgproto3.Query{
		String: fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (%s)", s.name, into.reached, r.options()),
	})
	for err = frontend.Flush(); err == nil; {
		var received pgproto3.BackendMessage
		received, err = frontend.Receive()
		switch m := received.(type) {
		case *pgproto3.ErrorResponse:
			err = failureOf(m)
		case *pgproto3.CommandComplete, *pgproto3.CopyDone:
			err = errors.New("the server has ended the stream")
		case *pgproto3.CopyData:
			if keepalive, invalid := protocol.ParseKeepalive(m.Data); invalid != nil {
				err = addData(assembler, m.Data)
			} else {
				into.reached = max(into.reached, keepalive.Sent)
				status := protocol.StandbyStatus{Write: into.reached, Flush: reached()}
				_, err = conn.Conn().Write(status.Append(nil, time.Now()))
			}
		}
	}
	errors.As(err, &into.failure)
	return err
}

func addData(a *assembler, body []byte) error {
	m, err := protocol.ParseXLogData(body)
	if err == nil {
		err = a.add(m)
	}
	if err != nil {
		return &finalError{code: invalidStream, text: err.Error()}
	}
	return nil
}

// readDirect returns what a slot on the publisher sends from one position to another, or until it fails. The slot
// stays where it is. It sends whole transactions, since what PostgreSQL streams is up to timing.
func (s slotAddress) readDirect(w *harness.World, r request, from, to protocol.LSN) (direct *transcript) {
	r.streaming = ""
	w.Eventually(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
		defer cancel()
		direct = &transcript{reached: from, direct: true}
		err := s.read(ctx, r, direct, func() protocol.LSN {
			if direct.reached >= to {
				cancel()
			}
			return 0
		})
		if direct.reached >= to || direct.failure != nil {
			return nil
		}
		return err
	})
	if direct.failure != nil && direct.failure.code == invalidStream {
		w.Must(direct.failure)
	}
	return direct
}

// stint is the time for which a consumer has one request.
type stint struct {
	request
	transcript
	from protocol.LSN
	// passed is the latest position, outside any transaction, that the consumer was seen to reach.
	passed protocol.LSN
}

// consumer is a client of a slot in the relay. It keeps its own position, and reconnects until its stream fails.
type consumer struct {
	slot, twin slotAddress
	// stint belongs to the reading goroutine while there is one. It is nil once the consumer has left or failed.
	stint *stint
	// stop ends that goroutine. It is nil while the consumer is away.
	stop func()

	mu       sync.Mutex
	progress consumerProgress
}

type consumerProgress struct {
	reached protocol.LSN
	failed  bool
	// lastError is what ended the latest connection.
	lastError string
}

const reconnectPause = 50 * time.Millisecond

func (c *consumer) connect() {
	if c.stint == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	var reading sync.WaitGroup
	c.stop = func() { cancel(); reading.Wait() }
	reading.Go(func() {
		lastError := "none"
		report := func() protocol.LSN {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.progress = consumerProgress{reached: c.stint.reached, failed: c.stint.failure != nil, lastError: lastError}
			return c.stint.reached
		}
		for c.stint.failure == nil && ctx.Err() == nil {
			lastError = c.slot.read(ctx, c.stint.request, &c.stint.transcript, report).Error()
			report()
			select {
			case <-ctx.Done():
			case <-time.After(reconnectPause):
			}
		}
	})
}

func (c *consumer) disconnect() {
	if c.stop != nil {
		c.stop()
		c.stop = nil
	}
}

func (c *consumer) status() consumerProgress {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.progress
}
