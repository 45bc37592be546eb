package control

import (
	"bytes"
	"context"
	"io"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/wal"
)

// errNoFile tells PostgreSQL that a file does not exist, which ends a recovery normally. No other error of a fetch may
// have its SQLSTATE.
var errNoFile error = protocol.Errorf(protocol.UndefinedFile, "%v", admin.ErrNoWALFile)

// walSource is the spool's WAL, or an archive's.
type walSource interface {
	View() *wal.View
	HistoryFile(protocol.TimelineID) (content []byte, found bool, err error)
}

// walFiles presents the spool's WAL as the files of a WAL archive.
type walFiles struct {
	wal walSource
	// physical is the setting upstream.physical, and upstream returns the state of the WAL connection.
	physical bool
	upstream func() cluster.Status
	// ask finds out how far the upstream's WAL reaches now. It is nil, like upstream, where no relay runs.
	ask func(context.Context, *wal.View) (walEnd, error)
	// behind, if set, says why the spool's end must not pass for the end of the WAL.
	behind error
	log    *zap.Logger
}

func (h *Host) walFiles() walFiles {
	return walFiles{
		wal: h.Spool.WAL(), physical: h.Cluster.Physical(), upstream: h.Cluster.Status, ask: h.askUpstream, log: h.Log,
	}
}

func (s *Server) fetchWAL(ctx context.Context, c command[admin.WALRequest]) (io.WriterTo, error) {
	return s.walFiles().open(ctx, c.args)
}

func (s *MirrorServer) fetchWAL(ctx context.Context, c command[admin.WALRequest]) (io.WriterTo, error) {
	snapshot, err := s.Mirror.Snapshot()
	if err != nil {
		return nil, err
	}
	a := s.walFiles()
	if !snapshot.Complete {
		a.behind = protocol.Errorf(protocol.CannotConnectNow,
			"the mirror has not caught up, so its last segment is not the end of the WAL").
			WithHint("Wait until it has. If the first relay is lost, run walrelay mirror promote --force. " +
				allowIncompleteHint)
	}
	return a.open(ctx, c.args)
}

func (a walFiles) open(ctx context.Context, request admin.WALRequest) (io.WriterTo, error) {
	file, err := protocol.ParseWALFile(request.File)
	switch {
	case err != nil:
		return nil, err
	case !a.physical:
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the relay takes no WAL, since upstream.physical is false")
	case !a.wal.View().Started():
		return nil, protocol.Errorf(protocol.CannotConnectNow, "the relay has no WAL yet").
			WithHint("Check --data-dir. walrelay status says why the upstream was not reached.")
	case request.SystemID != 0 && request.SystemID != a.wal.View().SystemID():
		return nil, protocol.Errorf(protocol.InvalidParameterValue,
			"the server is another database system: its identifier is %d, the spool's is %d",
			request.SystemID, a.wal.View().SystemID()).WithHint("Check --data-dir.")
	case file.Kind == protocol.SegmentFile:
		return a.openSegment(ctx, file, request)
	case file.Kind == protocol.OtherFile:
		return nil, errNoFile
	}
	content, found, err := a.wal.HistoryFile(file.Timeline)
	if err == nil && !found {
		err = errNoFile
	}
	return bytes.NewReader(content), err
}

// openSegment returns a segment's content. For a recovery, it refuses to let a gap, a fork or the end of a spool that
// lacks WAL pass for the end of the WAL.
func (a walFiles) openSegment(
	ctx context.Context, file protocol.WALFile, request admin.WALRequest,
) (io.WriterTo, error) {
	size := a.wal.View().SegmentSize()
	start, valid := file.Start(size)
	if !valid {
		return nil, protocol.Errorf(protocol.InvalidParameterValue, "no segment of %d MB has that name", size>>20).
			WithHint("Is this the relay of another cluster?")
	}
	plan := func(view *wal.View) (fill uint64, reach feedback.Reach) {
		fetch := feedback.Fetch{
			Timeline: file.Timeline, Segment: start, Local: request.LocalEnd,
			History: view.History(), SegmentSize: size, Start: view.Start(), End: view.End(),
		}
		if view.Remnants().WholeSegments(size).Has(start) {
			fetch.Start = start
		}
		return fetch.Plan()
	}
	inside := func(view *wal.View) bool {
		_, reach := plan(view)
		return reach != feedback.ReachesEnd
	}
	var shortfall, err error
	view := a.wal.View()
	if !request.Whole && !inside(view) {
		if shortfall, err = a.catchUp(ctx, inside); err != nil {
			return nil, err
		}
		view = a.wal.View()
	}
	fill, reach := plan(view)
	switch {
	case request.Whole, request.AllowIncomplete: // A standby streams the rest; an operator may accept less.
	case reach == feedback.ReachesGap:
		err = gapBefore(view)
	case reach == feedback.ReachesFork:
		err = a.checkFork(view, file.Timeline)
	case reach == feedback.ReachesEnd:
		err = shortfall
	}
	if err != nil {
		return nil, err
	}
	if fill == 0 || request.Whole && fill < uint64(size) {
		return nil, errNoFile
	}
	return segment{walFiles: a, view: view, start: start, end: start + protocol.LSN(fill)}, nil
}

// segment is a segment file that has the WAL [start, end), and zeros from there to the segment's size.
type segment struct {
	walFiles
	view       *wal.View
	start, end protocol.LSN
}

func (s segment) WriteTo(w io.Writer) (written int64, err error) {
	buf := make([]byte, protocol.MaxWALPayload)
	for size := int64(s.view.SegmentSize()); written < size; {
		data := buf[:min(int64(len(buf)), size-written)]
		if pos := s.start + protocol.LSN(written); pos >= s.end {
			clear(data)
		} else if data, err = s.read(pos, buf); err != nil {
			return written, err
		}
		n, err := w.Write(data)
		written += int64(n)
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

func (s segment) read(pos protocol.LSN, buf []byte) (data []byte, err error) {
	data = s.view.Recent(pos)
	if data == nil {
		data, err = s.view.Read(pos, buf)
	}
	switch {
	case err == nil:
		return data[:min(uint64(len(data)), s.end.Since(pos))], nil
	case !s.wal.View().Has(pos):
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the segment was trimmed while it was being read").
			WithHint("Hold the WAL of a recovery with walrelay slot create --at.")
	case !s.view.HasCached(pos): // The archive says what is wrong with it.
		return nil, protocol.Errorf(protocol.DataCorrupted, "%v", err).WithHint("%s", protocol.Describe(err).Hint)
	}
	s.log.Error("could not read WAL for wal fetch", zap.Error(err))
	return nil, protocol.Errorf(protocol.DataCorrupted, "could not read WAL at %s from the spool", pos).
		WithHint("The relay's log has the cause. " +
			"Take the segment from a mirror or an archive, or recover to a point before it.")
}
