package logical

import (
	"bytes"
	"cmp"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// commit passes a streamed transaction on as PostgreSQL would have sent it whole. It would not send one without
// changes, unless that is prepared.
func (s *stager) commit(txn *staged, m protocol.StreamControl, lsn protocol.LSN, sink wholeSink) error {
	if txn.end != 0 {
		if err := s.checkCommit(m, txn); err != nil {
			return err
		}
	}
	defer s.end(txn)
	txn.Committing(m.Position)
	begin, commit := m.Whole()
	r := &replay{stager: s, txn: txn, sink: sink, begin: begin}
	if m.Kind == protocol.OutStreamPrepare {
		if err := s.pass(protocol.XLogData{Start: txn.first, Data: begin}, sink); err != nil {
			return err
		}
		r.begin = nil
	}
	newer := txn.tables
	txn.tables = nil // Its own definitions are not newer ones.
	if err := r.run(); err != nil {
		return err
	}
	if r.begin != nil {
		return s.tell(txn, m, lsn)
	}
	if err := s.pass(protocol.XLogData{Start: lsn, Data: commit}, sink); err != nil {
		return err
	}
	for _, d := range newer {
		if d != nil {
			sink.relearn(*d)
		}
	}
	return nil
}

// pass gives the sink a message of a whole transaction. It notes a definition in the open transactions that have an
// older one, since the upstream does not send it again after their commits.
func (s *stager) pass(m protocol.XLogData, sink wholeSink) error {
	if len(s.open) == 0 || m.Continued || len(m.Data) == 0 {
		return sink.whole(m)
	}
	if kind := protocol.OutputKind(m.Data[0]); kind == protocol.OutType || kind == protocol.OutRelation {
		s.types = append(s.types, bytes.Clone(m.Data))
		if out, err := protocol.ParseOutput(m.Data); err == nil && kind == protocol.OutRelation {
			s.noteNewer(&definition{table: out.Relation, messages: s.types})
			s.types = nil
		}
	}
	return sink.whole(m)
}

func (s *stager) noteNewer(d *definition) {
	for _, txn := range s.open {
		if _, has := txn.tables[d.table]; has {
			txn.tables[d.table] = d
		}
	}
}

// replay reads a stage back, without the subtransactions that were rolled back.
type replay struct {
	*stager
	txn  *staged
	sink wholeSink
	// begin is the Begin message until it has been passed on. It gets the LSN of the first change, so the definitions
	// before that change wait in leading.
	begin   []byte
	leading [][]byte
	// missing is how many bytes of a long message are to come, and dropping says that it was rolled back.
	missing  int
	dropping bool
}

func (r *replay) run() error {
	if r.txn.end == 0 {
		return nil
	}
	reader, err := r.txn.Read(0, r.txn.end)
	if err != nil {
		return err
	}
	defer reader.Close()
	for reader.More() && err == nil {
		err = reader.Next(r.take)
		if err == nil {
			err = r.interrupted()
		}
	}
	return err
}

func (r *replay) take(e feedlog.Entry) error {
	if e.Size != 0 && protocol.IsGrants(e.Data) {
		return nil
	}
	m := protocol.XLogData{Start: e.LSN, Data: e.Data, Continued: e.Size == 0}
	r.missing = cmp.Or(e.Size, r.missing) - len(e.Data)
	m.Missing = r.missing
	if !m.Continued {
		var xid protocol.XID
		xid, m.Data = protocol.CutStreamedXID(e.Data)
		r.dropping = r.txn.aborted.has(xid)
	}
	switch {
	case r.dropping:
		return nil
	case r.begin == nil:
		return r.pass(m, r.sink)
	case protocol.OutputKind(m.Data[0]).Op() == "":
		r.leading = append(r.leading, bytes.Clone(m.Data))
		return nil
	}
	err := r.pass(protocol.XLogData{Start: m.Start, Data: r.begin}, r.sink)
	for _, data := range r.leading {
		if err == nil {
			err = r.pass(protocol.XLogData{Data: data}, r.sink)
		}
	}
	r.begin, r.leading = nil, nil
	if err != nil {
		return err
	}
	return r.pass(m, r.sink)
}
