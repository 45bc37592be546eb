package logical

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// A commit can be decoded before it is visible. The catalog is read again for up to visibilityPatience, at intervals
	// that double from firstRelook.
	visibilityPatience, firstRelook = 500 * time.Millisecond, 2 * time.Millisecond
)

// doubtError ends a stream that cannot go on for some shares. Nothing that is in doubt has entered the log.
type doubtError struct{ doubts feedback.Doubts }

func (*doubtError) Error() string { return "a share of the feed is in doubt" }

// sifter is for a connection whose feed serves several keys. Nothing enters the log before the sifter has cleared its
// position, and each definition gets its grants from here. A nil sifter clears all, and gives no grants.
type sifter struct {
	watch *feedback.Watch
	// evidence and records are nil in a relay without WAL.
	evidence *evidence
	records  *walrec.Reader
	// waiting is called before a wait that is not brief.
	waiting  func() error
	lookedAt time.Time
	// received returns how far the feed has come.
	received func() protocol.LSN
	// look reads the catalog. pause waits, and fails if the connection is to end.
	look  func() (*feedback.Inventory, error)
	pause func(time.Duration) error
}

// newSifter returns the sifter for the next stream from a server, or nil if the feed has one key. It lasts as long as
// ctx, and must be closed even if there is an error.
func (s *source) newSifter(ctx context.Context, checked server) (*sifter, error) {
	record := s.feed.Record()
	var sharers []feedback.Sharer
	for _, share := range record.OpenShares() {
		if share.Basis != nil {
			sharers = append(sharers,
				feedback.Sharer{ID: share.ID, Seat: share.Seat, Asking: share.Key.Asking(), Basis: *share.Basis})
		}
	}
	if sharers == nil || !checked.slot.Usable { // The upstream names what is wrong with such a slot.
		return nil, nil
	}
	if checked.unfit.Set() {
		return nil, s.doubtAll(checked.unfit)
	}
	f := &sifter{
		waiting: func() error { return nil }, lookedAt: time.Now(),
		received: func() protocol.LSN { return s.feed.Log().View().End },
		look:     func() (*feedback.Inventory, error) { return s.inventory(ctx, checked) },
		pause: func(d time.Duration) error {
			notify.Pause(ctx, d, nil)
			return context.Cause(ctx)
		},
	}
	inv, err := f.look()
	if err != nil {
		return nil, err
	}
	f.watch = feedback.NewWatch(checked.major, record.Key.Asking(), sharers, inv, f.received())
	if s.Config.Physical {
		if err := s.openEvidence(ctx, checked, f); err != nil {
			return nil, err
		}
	}
	if f.watch.Flat() {
		return f, f.clear(f.received())
	}
	return f, f.clear(inv.Position)
}

// openEvidence gives a sifter the WAL from the upstream slot's restart_lsn on. Every transaction that the stream can
// have began after that, and so did the DDL that such a one spans.
func (s *source) openEvidence(ctx context.Context, checked server, f *sifter) error {
	layout, err := s.layoutOf(checked)
	if err != nil {
		return protocol.Errorf(protocol.CannotConnectNow, "cannot read the upstream's WAL: %v", err)
	}
	f.evidence = &evidence{
		spool: s.WAL, layout: layout, history: s.feed.Record().History, waiting: func() error { return f.waiting() },
		dial: func(ctx context.Context) (*upstream.Conn, error) { return s.Dialer.Dial(ctx, upstream.ForBackfill) },
	}
	f.records = walrec.NewReader(layout, func(pos protocol.LSN) ([]byte, error) {
		data, err := f.evidence.read(ctx, pos)
		if err != nil {
			err = &sourceError{err}
		}
		return data, err
	}, checked.restart)
	return nil
}

// sourceError is a failure to get WAL, as opposed to WAL that cannot be understood.
type sourceError struct{ error }

func (e *sourceError) Unwrap() error { return e.error }

// inventory reads the catalog on the server that was checked. The upstream is about to flush the WAL that it goes with.
func (s *source) inventory(ctx context.Context, checked server) (*feedback.Inventory, error) {
	conn, err := s.dialControl(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if conn.RemoteAddr().String() != checked.address || !conn.Primary() {
		return nil, errInterrupted
	}
	inv, err := conn.Inventory(upstream.Wanted{Publications: s.feed.Key().Publications, ByTrigger: !s.Config.Physical})
	if err == nil && s.Config.Physical && !inv.Flat(s.feed.Key().Publications) {
		err = conn.FlushUpTo(inv.Position)
	}
	if errors.Is(err, upstream.ErrTooManyTables) || err != nil && !protocol.CodeOf(err).Transient() {
		return nil, s.doubtAll(feedback.ApartNoEvidence.Because("the catalog cannot be read: %v", err))
	}
	return inv, err
}

func (s *source) doubtAll(why feedback.Apart) error {
	record, doubts := s.feed.Record(), feedback.Doubts{}
	for _, share := range record.OpenShares() {
		doubts[share.ID] = why
	}
	return &doubtError{doubts: doubts}
}

func (f *sifter) close() {
	if f != nil && f.evidence != nil {
		f.evidence.close()
	}
}

// clear makes sure that no share is in doubt before a position, nor in the record that has the byte before it.
func (f *sifter) clear(pos protocol.LSN) error {
	if f == nil {
		return nil
	}
	if f.records == nil && f.watch.Rooted() && time.Since(f.lookedAt) >= surveyInterval {
		return f.relook(0)
	}
	received := f.received()
	for f.records != nil && f.records.Reached() < pos && len(f.watch.Doubts) == 0 {
		record, err := f.records.Next()
		failure, unavailable := errors.AsType[*sourceError](err)
		switch {
		case err == nil:
			f.watch.Take(record, received)
		case unavailable && protocol.CodeOf(failure.error).Transient():
			return failure.error
		default:
			f.watch.DoubtAll(feedback.ApartNoEvidence.Because("the WAL at %s cannot be read: %v", f.records.Reached(), err))
		}
	}
	return f.doubts()
}

func (f *sifter) doubts() error {
	if len(f.watch.Doubts) > 0 {
		return &doubtError{doubts: f.watch.Doubts}
	}
	return nil
}

// hear takes in a logical message, or its first piece, before that enters the log.
func (f *sifter) hear(m protocol.XLogData) error {
	if f == nil || f.records != nil {
		return nil
	}
	if note, is := protocol.ParseDDLNote(m); is {
		f.watch.Hear(note, m.Start)
	}
	return f.doubts()
}

// grants says who gets the changes of the table in a Relation message, from one at an LSN on. It reads the catalog
// again where that may help, for as long as patience lasts and at least once.
func (f *sifter) grants(relation []byte, at protocol.LSN, patience time.Duration) (feedback.TableVerdict, error) {
	table, _ := protocol.ParseDefinedName(relation)
	columns, err := protocol.ParseColumns(relation)
	if err != nil {
		return feedback.TableVerdict{}, unusable("%v at %s", err, at)
	}
	types := make([]uint32, len(columns))
	for i, column := range columns {
		types[i] = column.Type
	}
	if f.watch.Outdated(at) {
		if err := f.relook(0); err != nil {
			return feedback.TableVerdict{}, err
		}
	}
	began := time.Now()
	for wait := time.Duration(0); ; wait = max(2*wait, firstRelook) {
		verdict := f.watch.Judge(protocol.RelationID(table), types, at)
		if len(verdict.Doubts) == 0 || !verdict.Stale || wait > 0 && time.Since(began) >= patience {
			return verdict, nil
		}
		if err := f.relook(wait); err != nil {
			return verdict, err
		}
	}
}

// relook takes a new inventory after a wait. A commit that is not visible yet may be waiting for this very feed's
// consumer, so what has been received goes first.
func (f *sifter) relook(wait time.Duration) error {
	if err := f.waiting(); err != nil {
		return err
	}
	if err := f.pause(wait); err != nil {
		return err
	}
	inv, err := f.look()
	if err != nil {
		return err
	}
	f.lookedAt = time.Now()
	if !f.watch.Flat() {
		if err := f.clear(inv.Position); err != nil {
			return err
		}
	}
	f.watch.Relook(inv)
	return f.doubts()
}

// address puts a table's grants before the messages of its definition, which a change at an LSN needs.
func (f *sifter) address(d definition, at protocol.LSN) ([][]byte, error) {
	if f == nil {
		return d.messages, nil
	}
	verdict, err := f.grants(d.messages[len(d.messages)-1], at, visibilityPatience)
	if err == nil && len(verdict.Doubts) > 0 {
		err = &doubtError{doubts: verdict.Doubts}
	}
	return append([][]byte{verdict.Grants.Message(d.table)}, d.messages...), err
}
