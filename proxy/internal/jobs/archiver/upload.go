package archiver

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
)

// piecesPerStep is how many full pieces are uploaded before the manifest is replaced, so that the spool can let them go
// although the restore point is still far off.
const piecesPerStep = 8

// upload makes a restore point of the relay as it is now, unless the archive has that already.
func (a *Archiver) upload(ctx context.Context) error {
	if before := a.writer.Manifest(); a.writer.Unsettled() {
		if err := a.reached(a.writer.Settle(ctx)); err != nil {
			return err
		}
		if a.writer.Manifest().Point != before.Point {
			a.version = catalog.Version{} // The journal cannot go on from a version that was not kept.
		}
	}
	a.mu.Lock()
	a.begun++
	number, rewrite := a.begun, a.rewrite
	a.mu.Unlock()
	now, err := a.capture(rewrite || a.writer.Manifest().WantsWholeCatalog())
	if err == nil && a.isNews(now, a.writer.Manifest()) {
		a.noteBehind(now.point.Time)
		u := &uploader{Archiver: a, ctx: ctx, now: now, rewrite: rewrite}
		err = u.run()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.writer.Unsettled() {
		a.removing = nil
	}
	if err == nil {
		a.version, a.finished, a.behindSince, a.rewrite = now.version, number, time.Time{}, a.rewrite && !rewrite
	}
	return err
}

func (a *Archiver) noteBehind(since time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.behindSince.IsZero() {
		a.behindSince = since
	}
}

// uploader brings one instant into the archive.
type uploader struct {
	*Archiver
	ctx     context.Context
	now     instant
	rewrite bool

	draft *archive.Draft
	// breaks says that the draft no longer has all that the old restore point needs, so it counts only with the new one.
	breaks bool
	// pending is the bytes that the draft has been given.
	pending uint64
}

func (u *uploader) run() error {
	u.draft = u.writer.Draft(u.ctx)
	err := u.fill()
	if err == nil {
		err = u.setPoint()
	}
	if err != nil {
		u.draft.Abandon()
		return err
	}
	if err := u.commit(); err != nil {
		return err
	}
	u.trimmed = map[feedback.FeedID]protocol.LSN{}
	for id, s := range u.now.logs {
		u.trimmed[id] = u.now.expired(s).To
	}
	return u.forgetInheritance()
}

func (u *uploader) commit() error {
	for _, s := range u.now.logs {
		if s.cut() { // The pieces may have items of two histories.
			u.draft.Abandon()
			return errOvertaken
		}
	}
	defer u.moved.Fire()
	return u.reached(u.draft.Commit())
}

// step has the manifest lead to what has been uploaded so far, if that is much.
func (u *uploader) step() error {
	if u.breaks || u.pending < piecesPerStep*u.Memory.ArchivePiece() {
		return nil
	}
	if view := u.Spool.WAL().View(); view.Started() {
		u.draft.WAL.Known = view.End()
	}
	err := u.commit()
	u.draft, u.pending = u.writer.Draft(u.ctx), 0
	return err
}

// fill gives the draft all that the spool has of the instant's logs.
func (u *uploader) fill() error {
	ids := slices.Sorted(maps.Keys(u.now.logs))
	for _, id := range ids {
		if err := u.align(u.now.logs[id]); err != nil {
			return err
		}
	}
	for _, id := range ids {
		s := u.now.logs[id]
		for _, span := range u.lacking(s, u.draft.Logs[id].Index) {
			err := u.add(s, span)
			if damage.Is(err) { // The log was trimmed or closed, or the next round knows of its damage.
				return errors.Join(errOvertaken, err)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// align takes out of the draft what is no longer a log's, and puts the log on its history.
func (u *uploader) align(s source) error {
	old, known := u.draft.Logs[s.id]
	if s.wal != nil && known && old.History.Tip() > s.history.Tip() {
		return protocol.Errorf(protocol.CannotConnectNow,
			"the archive is on timeline %d, which the relay has yet to follow", old.History.Tip())
	}
	limit, forked := u.validTo(&u.draft.Manifest, s), !slices.Equal(old.History, s.history)
	u.breaks = u.breaks || known && (forked || old.Begin != s.begin || old.Index.End() > limit)
	if err := u.draft.Remove(s.id, feedback.Span{From: limit, To: protocol.MaxLSN}); err != nil {
		return err
	}
	u.draft.Logs[s.id] = archive.Log{Begin: s.begin, History: s.history, Index: u.draft.Logs[s.id].Index}
	if s.wal == nil || !forked && !u.rewrite {
		return nil
	}
	u.draft.WAL.SystemID, u.draft.WAL.SegmentSize = s.wal.SystemID(), s.wal.SegmentSize()
	files, err := u.Spool.WAL().HistoryFiles()
	if err != nil {
		return err
	}
	return u.draft.SetHistoryFiles(files)
}

// add uploads a span that the draft lacks, and with it the small pieces before it.
func (u *uploader) add(s source, span feedback.Span) error {
	size := u.Memory.ArchivePiece()
	sound, _ := u.sound(s).Next(span.From)
	from := u.draft.Logs[s.id].Index.MergeFrom(span.From, sound.From, size, time.Now())
	if err := u.draft.Remove(s.id, feedback.Span{From: from, To: span.From}); err != nil {
		return err
	}
	next, err := s.packer(feedback.Span{From: from, To: span.To}, size)
	for at := (archive.Key{LSN: from}); err == nil && at.LSN < span.To; {
		var piece *archive.Piece
		if piece, err = next(at.LSN); err != nil {
			return err
		}
		at, u.pending = piece.Entry().To, u.pending+piece.Entry().Raw
		err = u.draft.Add(s.id, piece)
		u.gotOn()
		if err == nil && at.Part == 0 && at.LSN >= span.From {
			err = u.step()
		}
	}
	return err
}

// packer returns a function that returns a span's next piece. It is given where the last one has ended.
func (s source) packer(span feedback.Span, size uint64) (func(protocol.LSN) (*archive.Piece, error), error) {
	if s.wal != nil {
		return func(at protocol.LSN) (*archive.Piece, error) {
			return s.wal.Pack(feedback.Span{From: at, To: span.To}, size)
		}, nil
	}
	packer, err := s.log.Packer(span)
	return func(protocol.LSN) (*archive.Piece, error) { return packer.Next(size) }, err
}

// setPoint makes the instant the draft's restore point, and takes out what only the old one needed.
func (u *uploader) setPoint() error {
	point := u.now.point
	point.Ends = map[feedback.FeedID]protocol.LSN{}
	for id := range u.draft.Logs {
		s, kept := u.now.logs[id]
		if !kept {
			u.draft.Drop(id)
			continue
		}
		// The archive has more than the spool if damage has taken the end of that.
		point.Ends[id] = max(s.end, u.draft.Logs[id].Index.End())
		if err := u.draft.Remove(id, u.now.expired(s)); err != nil {
			return err
		}
	}
	u.draft.WAL.Known = 0
	status := u.Cluster.Status()
	if status.State != feedback.StreamRunning || status.UpstreamEnd.Since(point.Ends[0]) > farBehind {
		u.draft.WAL.Known = status.UpstreamEnd
	}
	return u.draft.SetPoint(point, u.now.entries, u.now.whole)
}

// farBehind is the distance from the upstream's end at which a relay that streams is known to lack more than the last
// moments.
const farBehind = 64 << 20

// forgetInheritance notes that all the archive has is this directory's, now that it has made a restore point.
func (u *uploader) forgetInheritance() error {
	u.mu.Lock()
	inherited := u.inherited != nil
	u.mu.Unlock()
	if !inherited {
		return nil
	}
	if _, err := u.Spool.Catalog().EditArchive(func(r *catalog.Archive) { r.Inherited = nil }); err != nil {
		return err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.inherited = nil
	return nil
}
