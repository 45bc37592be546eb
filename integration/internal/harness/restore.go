package harness

import (
	"os"
	"path/filepath"

	"github.com/walrelay/walrelay/protocol"
)

// ColdCopy stops a server, copies its files, slots included, and starts it again. It returns the copy's directory.
func (s *Server) ColdCopy() string {
	s.w.t.Helper()
	dir := s.w.Path("copy")
	s.Stop()
	s.w.CopyDir(s.Dir, dir)
	s.Start()
	return dir
}

// ReplaceDir removes dir and moves the directory from into its place. Nothing may be using dir.
func (w *World) ReplaceDir(dir, from string) {
	w.t.Helper()
	w.Must(os.RemoveAll(dir))
	w.Must(os.Rename(from, dir))
}

// Restore kills a server, and starts it on the files of a ColdCopy. The server stays on its timeline.
func (s *Server) Restore(coldCopy string) {
	s.w.t.Helper()
	s.Kill()
	s.w.ReplaceDir(s.Dir, coldCopy)
	s.Start()
}

// LoseWAL kills a primary and starts it without its WAL from pos on, as after a power cut on a disk that
// ignores fsync. The primary must be on timeline 1, with 1 MB segments and no checkpoint since pos.
func (s *Server) LoseWAL(pos protocol.LSN) {
	s.w.t.Helper()
	const size protocol.SegmentSize = 1 << 20
	end := s.Flushed()
	s.Kill()
	for ; pos < end; pos = size.Next(pos) {
		path := filepath.Join(s.Dir, "pg_wal", size.FileName(1, pos))
		s.w.Must(os.Truncate(path, int64(pos-size.Floor(pos))))
		s.w.Must(os.Truncate(path, int64(size)))
	}
	s.Start()
}

// WritePast writes to an unpublished table until a primary's WAL has passed pos.
func (s *Server) WritePast(pos protocol.LSN) {
	s.w.t.Helper()
	for s.Flushed() <= pos {
		s.Exec("CREATE TABLE IF NOT EXISTS filler (n int); INSERT INTO filler SELECT generate_series(1, 2000)")
	}
}
