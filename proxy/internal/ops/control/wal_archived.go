package control

import (
	"context"
	"errors"
	"io"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/wal"
)

// archivedWAL is the WAL in an archive, as one manifest has it.
type archivedWAL struct {
	view  *wal.View
	files archive.HistoryFiles
}

func (a archivedWAL) View() *wal.View { return a.view }

func (a archivedWAL) HistoryFile(timeline protocol.TimelineID) ([]byte, bool, error) {
	content, found := a.files[timeline]
	return content, found, nil
}

// OpenArchived is wal fetch without a relay. If there is no such file it returns admin.ErrNoWALFile.
func OpenArchived(
	ctx context.Context, store archive.Store, reader *archive.Reader, request admin.WALRequest,
) (io.WriterTo, error) {
	m, source := reader.Manifest(), archivedWAL{view: wal.Archived(reader)}
	if !source.view.Started() {
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the archive has no WAL")
	}
	var err error
	if source.files, err = m.WAL.ReadHistoryFiles(ctx, store); err != nil {
		return nil, err
	}
	files := walFiles{wal: source, physical: true, log: zap.NewNop(), behind: archiveShortfall(m, source.view)}
	file, err := files.open(ctx, request)
	if errors.Is(err, errNoFile) {
		return nil, admin.ErrNoWALFile
	}
	return file, err
}

// archiveShortfall returns why the archive's end must not pass for the end of the WAL, or nil.
func archiveShortfall(m *archive.Manifest, view *wal.View) error {
	short := protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the archive's end, %s, is not the end of the WAL", view.End()).
		WithHint("Fetch the rest through a running relay. " + allowIncompleteHint)
	switch {
	case m.Point != nil && m.Point.Upstream.DeadEnd != nil:
		return short.WithDetail("The relay had halted: %s.", m.Point.Upstream.DeadEnd.Message)
	case m.WAL.Known > view.End():
		return short.WithDetail("At the relay's last upload, the WAL was known to reach %s.", m.WAL.Known)
	}
	return nil
}
