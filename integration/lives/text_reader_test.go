package lives

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// A history also has two slots of test_decoding, one read directly and one through the relay. Their consumers come only
// for each comparison, with options of their own, and under whatever settings the steps have left.

const textSuffix = "_text"

// textReaders is the state of those two consumers.
type textReaders struct {
	// random is not the generator's, so that it changes no history's steps.
	random *rand.Rand
	// pos is how far both have read.
	pos protocol.LSN
	// over says that the relay has held its slot.
	over bool
}

// beginText creates the two slots at one position, and has the relay take its own over.
func (l *life) beginText() {
	l.text.random = rand.New(rand.NewPCG(l.seed, 2))
	l.publisher.exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'test_decoding')",
		directName+textSuffix))
	l.publisher.exec(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('%s', '%s')",
		directName+textSuffix, relayedName+textSuffix))
	l.publisher.exec("COMMENT ON TABLE marker IS 'a transaction without changes'")
	l.compareText()
}

// compareText has both consumers read all that has committed, and requires the same messages with the same LSNs.
func (l *life) compareText() {
	if l.text.over {
		return
	}
	var options []string
	for _, name := range []string{"include-xids", "include-timestamp", "skip-empty-xacts", "only-local"} {
		options = append(options, fmt.Sprintf(`"%s" '%d'`, name, l.text.random.IntN(2)))
	}
	l.mark()
	end, err := protocol.ParseLSN(l.publisher.exec("SELECT pg_current_wal_flush_lsn()"))
	l.w.Must(err)
	var got [2][]protocol.XLogData
	for i, s := range l.subscribers() {
		l.w.Eventually(func() (err error) {
			got[i], err = l.readText(s, strings.Join(options, ", "), end)
			return err
		})
	}
	relayed, direct := got[0], got[1]
	if l.text.over { // A hold excuses nothing that was delivered before it.
		direct = direct[:min(len(direct), len(relayed))]
	}
	same := func(a, b protocol.XLogData) bool { return a.Start == b.Start && bytes.Equal(a.Data, b.Data) }
	if !slices.EqualFunc(relayed, direct, same) || len(direct) == 0 && !l.text.over {
		n := 0
		for n < min(len(relayed), len(direct)) && same(relayed[n], direct[n]) {
			n++
		}
		l.t.Fatalf("test_decoding (%s) has %d messages behind the relay and %d directly; the first %d are the same",
			options, len(relayed), len(direct), n)
	}
	if slot := l.textSlot(); slot.Feed == "" && harness.OtherRelay() == "" {
		l.t.Fatalf("the slot of test_decoding has no feed, so none is tested: %+v", slot)
	}
	l.text.pos = end
}

// textSlot returns the relay's slot, which is zero until its takeover has begun.
func (l *life) textSlot() admin.Slot {
	for _, slot := range l.relay.Status().Slots {
		if slot.Name == relayedName+textSuffix {
			return slot
		}
	}
	return admin.Slot{}
}

// readText returns the transactions that one consumer gets before end, and confirms those of the last time.
func (l *life) readText(s *subscriber, options string, end protocol.LSN) (got []protocol.XLogData, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	defer cancel()
	conn, err := pgconn.Connect(ctx, clientConninfo(s.source)+" replication=database")
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close(ctx) }()
	// A failed write shows in the next read.
	_, _ = conn.Conn().Write(protocol.Append(nil, &pgproto3.Query{
		String: fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (%s)", s.name+textSuffix, l.text.pos, options),
	}))
	for whole := 0; ; {
		reading, stop := context.WithTimeout(ctx, final/10)
		message, err := conn.ReceiveMessage(reading)
		stop()
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			return nil, pgconn.ErrorResponseToPgError(m)
		case *pgproto3.CopyBothResponse:
			_, _ = conn.Conn().Write(protocol.StandbyStatus{Flush: l.text.pos}.Append(nil, time.Now()))
		case *pgproto3.CopyData:
			if keepalive, err := protocol.ParseKeepalive(m.Data); err == nil {
				if keepalive.Sent >= end {
					return got[:whole], nil
				}
				continue
			}
			data, err := protocol.ParseXLogData(bytes.Clone(m.Data))
			l.w.Must(err)
			got = append(got, data)
			if bytes.HasPrefix(data.Data, []byte("COMMIT")) && data.Start <= end {
				whole = len(got)
			}
		case nil:
			if !pgconn.Timeout(err) || ctx.Err() != nil {
				return nil, err
			}
			// Only a backlog beyond the margin may be held.
			l.text.over = s == l.relayed && l.margin != 0 && holdCause(l.textSlot()) != ""
			if l.text.over {
				return got[:whole], nil
			}
		}
	}
}
