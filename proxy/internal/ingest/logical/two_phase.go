package logical

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// addTwoPhase takes in a message that begins, prepares or ends a prepared transaction. A PREPARE from before the log's
// end is a late one. Its commit follows at once, and completes the item.
func (p *packer) addTwoPhase(m protocol.XLogData) error {
	t, err := protocol.ParseTwoPhase(m.Data)
	if err != nil {
		return unusable("%v at %s", err, m.Start)
	}
	begins, ahead := t.Kind == protocol.OutBeginPrepare, t.Position >= p.End()
	within := func(kind feedlog.ItemKind) bool { return p.open && p.item.Kind == kind && p.item.XID == t.XID }
	switch {
	case !p.open && ahead:
		p.date(t.Position)
		p.beginTwoPhase(t, m.Start)
	case !p.open && begins:
		p.date(protocol.MaxLSN) // The commit's position is not known yet, and a delay must not begin too early.
		p.beginTwoPhase(t, m.Start)
		p.item.Kind, p.item.Prepared, p.item.Position = feedlog.ItemLatePrepare, t.Position, 0
	case t.Kind == protocol.OutPrepare && within(feedlog.ItemPrepare):
		p.item.End = t.End
	case t.Kind == protocol.OutPrepare && within(feedlog.ItemLatePrepare):
	case t.Kind == protocol.OutCommitPrepared && within(feedlog.ItemLatePrepare) && ahead:
		p.item.Position, p.item.End, p.item.Committed = t.Position, t.End, t.Time
	default:
		return unusable("a %q message out of order, at %s", byte(t.Kind), m.Start)
	}
	p.open, p.sent, p.committed = true, m.Time, t.Time
	if err := p.define(t.Kind, m.Start); err != nil {
		return err
	}
	return p.addData(len(m.Data), m)
}

// beginTwoPhase gives a new item its header. Any other message than Begin Prepare is a whole item. For a Prepare that
// is so on PostgreSQL 18, if the transaction has written nothing.
func (p *packer) beginTwoPhase(t protocol.TwoPhaseMessage, lsn protocol.LSN) {
	p.item = feedlog.Item{
		Kind: feedlog.ItemPrepare, Position: t.Position, End: t.End, FirstLSN: t.Position,
		XID: t.XID, Committed: t.Time, GID: t.GID, Empty: true,
	}
	switch t.Kind {
	case protocol.OutBeginPrepare:
		p.item.End, p.item.FirstLSN = 0, lsn
	case protocol.OutCommitPrepared:
		p.item.Kind = feedlog.ItemCommitPrepared
	case protocol.OutRollbackPrepared:
		p.item.Kind, p.item.FirstLSN = feedlog.ItemRollbackPrepared, p.End()
	default:
	}
}
