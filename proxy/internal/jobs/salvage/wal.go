package salvage

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

// walSource reads the WAL along one timeline history. It reads from the spool, and for LSNs before the spool's start
// from the segment files in dirs.
type walSource struct {
	spool   *wal.Log
	dirs    []string
	size    protocol.SegmentSize
	history protocol.History
}

// newWALSource returns a source that follows the spool's timeline history. If the spool has no WAL, it follows the
// newest history file in dirs.
func newWALSource(log *wal.Log, size protocol.SegmentSize, dirs ...string) (s walSource, err error) {
	s = walSource{spool: log, dirs: slices.DeleteFunc(dirs, func(dir string) bool { return dir == "" }), size: size}
	if view := log.View(); view.Started() {
		s.history = view.History()
		return s, nil
	}
	var tip protocol.TimelineID = 1
	for _, dir := range s.dirs {
		// A directory that cannot be read shows later, as missing segments.
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if file, err := protocol.ParseWALFile(entry.Name()); err == nil && entry.Name() == file.Timeline.HistoryFileName() {
				tip = max(tip, file.Timeline)
			}
		}
	}
	content, err := s.historyFile(tip)
	if err == nil {
		s.history, err = protocol.ParseHistory(tip, content)
	}
	return s, err
}

// historyFile returns a timeline's history file from the spool or from dirs, or nil if there is none.
func (s walSource) historyFile(timeline protocol.TimelineID) ([]byte, error) {
	content, found, err := s.spool.HistoryFile(timeline)
	if found || err != nil {
		return content, err
	}
	for _, dir := range s.dirs {
		if content, err := os.ReadFile(filepath.Join(dir, timeline.HistoryFileName())); !errors.Is(err, fs.ErrNotExist) {
			return content, err
		}
	}
	return nil, nil
}

func (s walSource) fileName(pos protocol.LSN) string {
	return s.size.FileName(upstream.TimelineFor(s.history, s.size, pos), pos)
}

// reader returns a function that reads WAL at an LSN. Each such function has a buffer of its own.
func (s walSource) reader() walrec.Source {
	buf := make([]byte, protocol.MaxWALPayload)
	return func(pos protocol.LSN) ([]byte, error) {
		view := s.spool.View()
		switch {
		case !view.Started() || pos < view.Start():
			return s.readFile(pos, buf)
		case pos >= view.History().Fork(s.history):
			return nil, refuse("a promotion has left the WAL from %s on behind", pos).WithHint("Run the salvage again.")
		case pos >= view.End():
			return nil, walrec.ErrEnd
		}
		return view.Read(pos, buf)
	}
}

func (s walSource) readFile(pos protocol.LSN, buf []byte) ([]byte, error) {
	for _, dir := range s.dirs {
		for _, suffix := range []string{"", ".partial"} {
			f, err := os.Open(filepath.Join(dir, s.fileName(pos)+suffix))
			if errors.Is(err, fs.ErrNotExist) {
				continue
			} else if err != nil {
				return nil, err
			}
			n, err := f.ReadAt(buf, int64(pos-s.size.Floor(pos)))
			_ = f.Close()
			if n > 0 {
				return buf[:n], nil
			}
			if !errors.Is(err, io.EOF) {
				return nil, err
			}
		}
	}
	return nil, walrec.ErrEnd
}

// atEnd reports whether running out of WAL at pos means the end of all WAL, and not a gap before the spool's start.
func (s walSource) atEnd(pos protocol.LSN) bool {
	view := s.spool.View()
	return !view.Started() || pos >= view.Start()
}

func (s walSource) gap(pos protocol.LSN) error {
	return refuse("the WAL is broken after %s: the segment %s or the next is missing, or not whole", pos, s.fileName(pos)).
		WithHint("Name a directory that has it, uncompressed, with --wal-dir.")
}
