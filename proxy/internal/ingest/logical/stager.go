package logical

import (
	"context"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/feedlog"
)

const (
	// maxStages is how many streamed transactions may be open on a feed.
	maxStages = 1024
	// maxBlock is the size at which a block is passed on to live consumers, although the upstream's goes on.
	maxBlock = 256 << 10
)

// errCannotStage ends a stream that is to go on with whole transactions.
var errCannotStage = errors.New("a streamed transaction cannot be staged")

// wholeSink takes what a stream would bring if no transaction were streamed.
type wholeSink interface {
	// whole takes a message, or a piece of one.
	whole(m protocol.XLogData) error
	// relearn takes a definition that the upstream has sent before, and counts on from now on.
	relearn(d definition)
}

// stager keeps one connection's streamed transactions until they commit, and then passes each on whole.
type stager struct {
	log *feedlog.Log
	// off says that the connection has not asked for streaming. Its messages need not even be pgoutput's.
	off bool
	// interrupted is asked during a long transaction's passing on.
	interrupted func() error
	// check finds the transactions that would differ if they were whole. checkCommit is its atCommit.
	check       commitCheck
	checkCommit func(commit protocol.StreamControl, txn *staged) error
	// announce is given the events for live consumers. While it is nil there are none, then or later, of a transaction
	// that begins.
	announce func(feedlog.Event) error
	// Neither are there any of a transaction that began before liveFrom. Consumers may have had its PREPARE.
	// checkEarly is given the first LSN of such a transaction.
	liveFrom   protocol.LSN
	checkEarly func(first protocol.LSN) error

	// sifter is set on a shared feed. unaddressed are then the Relation messages since the last change within a block.
	sifter      *sifter
	unaddressed [][]byte

	writer feedlog.StageWriter
	open   map[protocol.XID]*staged
	// used says that the connection has had a streamed transaction.
	used bool
	// current is the transaction whose block is being received, or nil. block is what it has had since the last event.
	current   *staged
	block     feedlog.Event
	blockSize int
	// types are the Type messages since the last Relation message outside a block.
	types [][]byte
}

// staged is an open, streamed transaction.
type staged struct {
	*feedlog.Stage
	// live says that its events are announced. end is where its last block ends.
	live bool
	end  int64
	// began is the LSN of its first change, of any kind, until a message has been compared with that. beganWithRow says
	// that this change was a published row's.
	began        protocol.LSN
	beganWithRow bool
	// first is that LSN for good.
	first protocol.LSN
	// subtransactions has those that have had a message, and aborted those whose rollback the upstream has told.
	subtransactions, aborted xidSet
	// tables has those that it has defined. The value is set if another transaction has defined the table since.
	tables map[protocol.RelationID]*definition
}

// xidSet takes little room for xids that are close to each other.
type xidSet map[protocol.XID]uint64

func (s xidSet) add(xid protocol.XID)      { s[xid/64] |= 1 << (xid % 64) }
func (s xidSet) has(xid protocol.XID) bool { return s[xid/64]&(1<<(xid%64)) != 0 }

// within reports whether each xid of the set is in one of two others.
func (s xidSet) within(a, b xidSet) bool {
	for word, bits := range s {
		if bits&^(a[word]|b[word]) != 0 {
			return false
		}
	}
	return true
}

// newStager returns the stager of a connection that lasts as long as ctx.
func (s *source) newStager(ctx context.Context, conn *upstream.Conn, streaming protocol.Streaming) *stager {
	check := commitCheck{needless: conn.Relay(), noOrigin: s.feed.Key().NoOrigin, major: conn.MajorVersion()}
	if s.Config.Physical {
		check.wal = s.WAL
	}
	return &stager{
		log: s.feed.Log(), off: streaming == protocol.StreamingOff, open: map[protocol.XID]*staged{},
		check:       check,
		checkCommit: func(m protocol.StreamControl, txn *staged) error { return check.atCommit(ctx, m, txn) },
		checkEarly:  func(first protocol.LSN) error { return s.checkEarlyStage(ctx, first) },
		interrupted: func() error { return errors.Join(context.Cause(ctx), s.Room.Full()) },
	}
}

// close gives up the open transactions, which the upstream sends again on the next connection.
func (s *stager) close() { s.log.LoseStages() }

// take takes in a message of the stream, or a piece of one.
func (s *stager) take(m protocol.XLogData, sink wholeSink) error {
	switch {
	case s.off:
		return sink.whole(m)
	case !m.Continued && protocol.IsStreamControl(m.Data):
		control, err := protocol.ParseStreamControl(m.Data)
		if err != nil {
			return unusable("%v at %s", err, m.Start)
		}
		return s.control(control, m.Start, sink)
	case s.current != nil:
		return s.stage(m)
	case len(s.open) > 0 && !m.Continued && len(m.Data) > 0 && protocol.OutputKind(m.Data[0]).TwoPhase():
		// PostgreSQL can stream a transaction that was prepared before the stream's start, and then send just its end.
		if t, err := protocol.ParseTwoPhase(m.Data); err == nil && s.open[t.XID] != nil {
			if err := s.control(protocol.StreamControl{
				Kind: protocol.OutStreamAbort, XID: t.XID, SubXID: t.XID, Time: t.Time,
			}, 0, sink); err != nil {
				return err
			}
		}
	}
	return s.pass(m, sink)
}

func (s *stager) control(m protocol.StreamControl, lsn protocol.LSN, sink wholeSink) error {
	txn := s.open[m.XID]
	switch inBlock := s.current != nil; {
	case m.Kind == protocol.OutStreamStop && inBlock:
		err := s.cutBlock()
		s.current = nil
		return err
	case inBlock:
	case m.Kind == protocol.OutStreamStart && m.First == (txn == nil):
		return s.start(m.XID, lsn)
	case (m.Kind == protocol.OutStreamCommit || m.Kind == protocol.OutStreamPrepare) && txn != nil:
		return s.commit(txn, m, lsn, sink)
	case m.Kind == protocol.OutStreamAbort && txn == nil: // PostgreSQL 18 sends some of those.
		return nil
	case m.Kind == protocol.OutStreamAbort:
		txn.aborted.add(m.SubXID)
		if m.SubXID == m.XID {
			defer s.end(txn)
		}
		return s.tell(txn, m, lsn)
	}
	return unusable("a %q message out of order, at %s", byte(m.Kind), lsn)
}

func (s *stager) start(xid protocol.XID, lsn protocol.LSN) error {
	s.used = true
	if s.open[xid] == nil {
		if len(s.open) == maxStages {
			return fmt.Errorf("%w: %d are open", errCannotStage, maxStages)
		}
		if lsn < s.liveFrom {
			if err := s.checkEarly(lsn); err != nil {
				return err
			}
		}
		s.open[xid] = &staged{
			Stage: s.log.NewStage(xid), live: s.announce != nil && lsn >= s.liveFrom, began: lsn, first: lsn,
			subtransactions: xidSet{}, aborted: xidSet{}, tables: map[protocol.RelationID]*definition{},
		}
	}
	s.current = s.open[xid]
	return nil
}

// stage adds a message within a block to its transaction.
func (s *stager) stage(m protocol.XLogData) error {
	entry, divisible := feedlog.Entry{Data: m.Data}, true
	if !m.Continued {
		kind, table, err := protocol.ParseStreamed(m.Data)
		switch {
		case err != nil:
			return unusable("%v at %s", err, m.Start)
		case kind == protocol.OutOrigin:
			return errMayHaveOrigin
		case kind == protocol.OutMessage:
			return errHasMessage
		case kind == protocol.OutRelation:
			s.current.tables[table] = nil
		}
		if err := s.addressStaged(kind, m); err != nil {
			return err
		}
		if xid := protocol.StreamedXID(m.Data); xid != s.current.XID {
			s.current.subtransactions.add(xid)
		}
		if txn := s.current; txn.began != 0 && kind.Op() != "" {
			txn.beganWithRow, txn.began = m.Start == txn.began, 0
			if err := s.check.atFirstChange(txn.beganWithRow); err != nil {
				return err
			}
		}
		entry.LSN, entry.Size = m.Start, len(m.Data)+m.Missing
		divisible = kind.Op() != "" && kind != protocol.OutTruncate
		if s.block.FirstLSN == 0 {
			s.block.FirstLSN = m.Start
		}
		s.block.LastLSN = max(s.block.LastLSN, m.Start)
	}
	if err := s.writer.Add(s.current.Stage, entry, divisible); err != nil {
		return err
	}
	s.blockSize += len(m.Data)
	if s.blockSize >= maxBlock && m.Missing == 0 && divisible {
		return s.cutBlock()
	}
	return nil
}

// cutBlock writes out what the current transaction has had since its last block, and announces that.
func (s *stager) cutBlock() error {
	txn, block := s.current, s.block
	s.block, s.blockSize = feedlog.Event{}, 0
	end, err := s.writer.Flush(txn.Stage)
	if err != nil || end == txn.end {
		return err
	}
	block.Stage, block.From, block.To, block.After = txn.Stage, txn.end, end, block.LastLSN
	txn.end = end
	if !txn.live {
		return nil
	}
	return s.announce(block)
}

// tell announces a message that ends a subtransaction or the transaction, if that has had a block.
func (s *stager) tell(txn *staged, m protocol.StreamControl, lsn protocol.LSN) error {
	if !txn.live || txn.end == 0 {
		return nil
	}
	return s.announce(feedlog.Event{
		Stage: txn.Stage, Message: m.Append(nil, protocol.StreamingParallel),
		FirstLSN: lsn, After: max(lsn, m.Position, m.End),
	})
}

func (s *stager) end(txn *staged) {
	delete(s.open, txn.XID)
	txn.End()
}
