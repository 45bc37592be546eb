package logical

import (
	"bytes"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// addressStaged is given each message of a block on a shared feed, before that is staged. Between a Relation message
// and its change it stages the table's grants, for the consumers that follow the transaction while it runs.
//
// The catalog does not show what that transaction has done itself. So a doubt only makes it wait for its commit, where
// its definitions are judged again.
func (s *stager) addressStaged(kind protocol.OutputKind, m protocol.XLogData) error {
	txn := s.current
	if s.sifter == nil || !txn.live {
		return nil
	}
	if kind == protocol.OutRelation {
		_, relation := protocol.CutStreamedXID(bytes.Clone(m.Data))
		s.unaddressed = append(s.unaddressed, relation)
	}
	if kind.Op() == "" || len(s.unaddressed) == 0 {
		return nil
	}
	relations := s.unaddressed
	s.unaddressed = nil
	if err := s.sifter.clear(m.Start); err != nil {
		return err
	}
	for _, relation := range relations {
		verdict, err := s.sifter.grants(relation, m.Start, 0)
		if err != nil {
			return err
		}
		if len(verdict.Doubts) > 0 {
			defer func() { txn.live = false }()
			return s.tell(txn, protocol.StreamControl{Kind: protocol.OutStreamAbort, XID: txn.XID, SubXID: txn.XID}, 0)
		}
		table, _ := protocol.ParseDefinedName(relation)
		grants := verdict.Grants.Message(protocol.RelationID(table))
		if err := s.writer.Add(txn.Stage, feedlog.Entry{Size: len(grants), Data: grants}, false); err != nil {
			return err
		}
	}
	return nil
}
