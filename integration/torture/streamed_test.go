//go:build torture

package torture

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pglogrepl"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

const (
	// blockOfRows outgrows logical_decoding_work_mem.
	blockOfRows = "INSERT INTO t (v) SELECT 'streamed' FROM generate_series(1, 500)"
	// longPause is the time between the statements of a long transaction.
	longPause = 200 * time.Millisecond
)

// longTransactions are streamed, and stay open while others commit and faults strike.
var longTransactions = [][]string{
	{"BEGIN; " + blockOfRows, blockOfRows, "COMMIT"},
	{"BEGIN; " + blockOfRows, "ROLLBACK"},
	{"BEGIN; " + blockOfRows, "SAVEPOINT s; " + blockOfRows, "ROLLBACK TO s; INSERT INTO t (v) VALUES ('kept')", "COMMIT"},
	{"BEGIN; SAVEPOINT s; " + blockOfRows, "ROLLBACK TO s", "COMMIT"},
	{"BEGIN; SAVEPOINT s; " + blockOfRows, "RELEASE s", "COMMIT"},
	{
		"BEGIN; " + blockOfRows,
		"ALTER TABLE wide DROP IF EXISTS extra, ADD extra int; UPDATE wide SET extra = id; " + blockOfRows + "; COMMIT",
	},
}

func writeLongTransaction(session *harness.Session, random *rand.Rand) error {
	for _, sql := range longTransactions[random.IntN(len(longTransactions))] {
		if _, err := session.Try(sql); err != nil {
			return err
		}
		time.Sleep(longPause)
	}
	return nil
}

// streamAssembler is the folder of a tap that asks for streaming. It keeps a streamed transaction until its commit.
type streamAssembler struct {
	folder
	// current is the xid whose block is being received, or zero.
	current uint32
	open    map[uint32][]streamedMessage
	commits *atomic.Int64
}

// streamedMessage is a message of a block. Its data is without the xid.
type streamedMessage struct {
	xid  uint32
	lsn  protocol.LSN
	data []byte
}

func (a *streamAssembler) add(lsn protocol.LSN, data []byte) (*transaction, error) {
	kind := pglogrepl.MessageType(data[0])
	if kind == pglogrepl.MessageTypeStreamStop && a.current != 0 {
		a.current = 0
		return nil, nil
	}
	xid := binary.BigEndian.Uint32(data[1:])
	messages, known := a.open[xid]
	switch {
	case a.current != 0:
		a.open[a.current] = append(a.open[a.current], streamedMessage{xid, lsn, slices.Concat(data[:1], data[5:])})
	case a.inTransaction():
		return a.folder.add(lsn, data)
	case kind == pglogrepl.MessageTypeStreamStart && known == (data[5] == 0):
		a.current, a.open[xid] = xid, messages
	case kind == pglogrepl.MessageTypeStreamAbort && known:
		sub := binary.BigEndian.Uint32(data[5:])
		a.open[xid] = slices.DeleteFunc(messages, func(m streamedMessage) bool { return m.xid == sub })
		if sub == xid {
			delete(a.open, xid)
		}
	case kind == pglogrepl.MessageTypeStreamCommit && known:
		delete(a.open, xid)
		return a.commit(messages, lsn, data)
	case kind == pglogrepl.MessageTypeBegin && a.open[binary.BigEndian.Uint32(data[17:])] == nil:
		return a.folder.add(lsn, data)
	default:
		return nil, fmt.Errorf("a message %q that does not fit the streamed transactions, at %s", data[0], lsn)
	}
	return nil, nil
}

// commit folds a streamed transaction as the whole one that it stands for, if there is one.
func (a *streamAssembler) commit(messages []streamedMessage, lsn protocol.LSN, data []byte) (*transaction, error) {
	if len(messages) == 0 {
		return nil, nil
	}
	begin := streamedMessage{data: slices.Concat([]byte("B"), data[6:14], data[22:30], data[1:5])}
	for _, m := range slices.Insert(messages, 0, begin) {
		if _, err := a.folder.add(m.lsn, m.data); err != nil {
			return nil, err
		}
	}
	a.commits.Add(1)
	return a.folder.add(lsn, slices.Concat([]byte("C"), data[5:]))
}

// checkStreamed fails a run in which no transaction has reached a tap in blocks, through either tier.
func (c *cluster) checkStreamed() {
	for _, t := range c.taps {
		if !t.streams {
			continue
		}
		n := t.streamed.Load()
		c.t.Logf("%s got %d transactions while they ran", t.slot, n)
		if (n > 0) != (t.delay == 0) {
			c.t.Errorf("%s must get some of those if it has no delay, and otherwise none", t.slot)
		}
	}
}
