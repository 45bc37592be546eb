package store

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

const (
	sealFile = "SEAL"
	// sealSize is a sector, which a disk writes whole or not at all.
	sealSize = 512
	// maxStamps is the number of stamps that fit into a seal. A database needs fewer log files than that at a time.
	maxStamps    = 10
	maxStampName = 24
	// sealDelay is how far the seal may lag behind a log that has no twin.
	sealDelay = 50 * time.Millisecond

	logSuffix      = ".log"
	manifestPrefix = "MANIFEST-"
	// TwinPrefix begins the name of a twin, which is a second copy of a file to repair the original from.
	TwinPrefix = "twin-"
)

// Castagnoli is the table for CRC-32C, the checksum of the spool's own files.
var Castagnoli = crc32.MakeTable(crc32.Castagnoli)

// stamp records the length and the checksum of the part of a file that has been synced.
type stamp struct {
	name     string
	length   int64
	checksum uint32
}

// encodeSeal returns the content of a seal file. It uses the storage of dst.
func encodeSeal(dst []byte, stamps []stamp) []byte {
	dst = dst[:0]
	for _, s := range stamps {
		dst = fmt.Appendf(dst, "%s %d %08x\n", s.name, s.length, s.checksum)
	}
	dst = fmt.Appendf(dst, "%08x\n", crc32.Checksum(dst, Castagnoli))
	return append(dst, make([]byte, sealSize-len(dst))...)
}

// decodeSeal parses the content of a seal file. A seal that was never written is valid, and has no stamps.
func decodeSeal(content []byte) (stamps []stamp, valid bool) {
	if len(bytes.Trim(content, "\x00")) == 0 {
		return nil, true
	}
	for line := range strings.Lines(string(content)) {
		var s stamp
		_, err := fmt.Sscanf(line, "%s %12d %8x\n", &s.name, &s.length, &s.checksum)
		if err != nil || len(s.name) > maxStampName || s.length < 0 || len(stamps) == maxStamps {
			break
		}
		stamps = append(stamps, s)
	}
	if !bytes.Equal(encodeSeal(nil, stamps), content) {
		return nil, false
	}
	return stamps, true
}

// sealedFS is one database's file system. Pebble takes damage to its newest log or to its
// MANIFEST for the torn end of a crash: it drops the rest in silence, and deletes the tables
// that it has forgotten. So after each sync the seal records how those files begin.
//
// The seal itself is synced only before a file that it names goes away. After a power cut it may therefore say less
// than was synced, but never more. For a log without a twin the seal is also written up to sealDelay late.
//
// A twin is a second copy of a file, from which a damaged original is repaired.
type sealedFS struct {
	vfs.FS
	dir string
	// twinLogs says that Pebble's log files get twins. A MANIFEST always has one.
	twinLogs bool

	mu     sync.Mutex
	stamps []stamp
	// file is nil until the seal is first written.
	file vfs.File
	buf  []byte
	// due is the timer that will write the seal file. It is nil unless the file lags behind the stamps.
	due *time.Timer
}

func isManifest(name string) bool { return strings.HasPrefix(name, manifestPrefix) }

func (s *sealedFS) path(name string) string { return s.PathJoin(s.dir, name) }

func (s *sealedFS) Unwrap() vfs.FS { return s.FS }

func (s *sealedFS) Create(path string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if err := s.unseal(path); err != nil {
		return nil, err
	}
	f, err := s.FS.Create(path, category)
	return s.watch(path, f, err)
}

func (s *sealedFS) ReuseForWrite(from, to string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if err := s.unseal(from); err != nil {
		return nil, err
	}
	f, err := s.FS.ReuseForWrite(from, to, category)
	return s.watch(to, f, err)
}

func (s *sealedFS) Remove(path string) error {
	if err := s.unseal(path); err != nil {
		return err
	}
	return s.FS.Remove(path)
}

// names returns the log files and MANIFESTs that have been synced, and not yet removed or reused.
func (s *sealedFS) names() (names []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.stamps {
		names = append(names, st.name)
	}
	return names
}

// hasTwin reports whether a file of that name is kept in two copies.
func (s *sealedFS) hasTwin(name string) bool {
	return isManifest(name) || s.twinLogs && strings.HasSuffix(name, logSuffix)
}

// watch takes the result of creating a file. It wraps a log or a MANIFEST, so that each sync updates the seal.
func (s *sealedFS) watch(path string, f vfs.File, err error) (vfs.File, error) {
	name := s.PathBase(path)
	if err != nil || !isManifest(name) && !strings.HasSuffix(name, logSuffix) {
		return f, err
	}
	sealed := &sealedFile{File: f, seal: s, written: stamp{name: name}}
	if s.hasTwin(name) {
		sealed.twin, err = s.FS.Create(s.path(TwinPrefix+name), vfs.WriteCategoryUnspecified)
		if err != nil {
			return nil, errors.Join(err, f.Close())
		}
	}
	// Pebble syncs a MANIFEST's directory entry only along with that of the marker file which points to it. A power
	// cut could leave the marker without the MANIFEST.
	if isManifest(name) {
		if err := SyncDir(s.FS, s.dir); err != nil {
			return nil, errors.Join(err, sealed.Close())
		}
	}
	return sealed, nil
}

// unseal durably removes a file's stamp from the seal, and removes the file's twin.
func (s *sealedFS) unseal(path string) (err error) {
	name := s.PathBase(path)
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.stamps, func(st stamp) bool { return st.name == name }); i >= 0 {
		s.stamps = slices.Delete(s.stamps, i, i+1)
		err = s.storeLocked(true)
	}
	if err == nil && s.hasTwin(name) {
		err = s.FS.Remove(s.path(TwinPrefix + name))
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
	}
	return err
}

// put records a file's stamp after a sync of that file.
func (s *sealedFS) put(st stamp) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.stamps, func(other stamp) bool { return other.name == st.name }); i >= 0 {
		s.stamps[i] = st
		if s.hasTwin(st.name) {
			return s.storeLocked(false)
		}
		// A commit on the primary may be waiting for this sync, so the seal is written later.
		if s.due == nil {
			s.due = time.AfterFunc(sealDelay, s.catchUp)
		}
		return nil
	}
	// A full seal gives up the stamp of the oldest log file, which is only waiting to be reused.
	full := len(s.stamps) == maxStamps
	if full {
		oldest := max(0, slices.IndexFunc(s.stamps, func(other stamp) bool { return !isManifest(other.name) }))
		s.stamps = slices.Delete(s.stamps, oldest, oldest+1)
	}
	s.stamps = append(s.stamps, st)
	return s.storeLocked(full)
}

// catchUp writes the stamps that put has left for later.
func (s *sealedFS) catchUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.due != nil {
		_ = s.storeLocked(false) // A seal may always say less than was synced, so a failure does no harm.
	}
}

// storeLocked writes the stamps to the seal file, and syncs that if durably is set.
func (s *sealedFS) storeLocked(durably bool) (err error) {
	if s.due != nil {
		s.due.Stop()
		s.due = nil
	}
	if s.file == nil {
		s.file, err = s.OpenReadWrite(s.path(sealFile), vfs.WriteCategoryUnspecified)
		if err != nil {
			return err
		}
	}
	s.buf = encodeSeal(s.buf, s.stamps)
	_, err = s.file.WriteAt(s.buf, 0)
	if err != nil || !durably {
		return err
	}
	return s.file.SyncData()
}

func (s *sealedFS) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file == nil {
		return nil
	}
	return errors.Join(s.storeLocked(true), s.file.Close())
}

// sealedFile is a log or a MANIFEST whose syncs update the seal. It is written from its beginning, by one goroutine
// at a time.
type sealedFile struct {
	vfs.File
	seal    *sealedFS
	written stamp
	// twin is nil if the file has none. It is synced only when it is closed: an earlier sync would matter only if a
	// crash and damage came together.
	twin vfs.File
}

func (f *sealedFile) Write(p []byte) (int, error) {
	f.written.length += int64(len(p))
	f.written.checksum = crc32.Update(f.written.checksum, Castagnoli, p)
	if f.twin != nil {
		if _, err := f.twin.Write(bytes.Clone(p)); err != nil { // A file may scribble on what it is given.
			return 0, err
		}
	}
	return f.File.Write(p)
}

func (f *sealedFile) Sync() error     { return f.synced(f.File.Sync()) }
func (f *sealedFile) SyncData() error { return f.synced(f.File.SyncData()) }

func (f *sealedFile) synced(err error) error {
	if err != nil {
		return err
	}
	return f.seal.put(f.written)
}

func (f *sealedFile) Close() error {
	if f.twin == nil {
		return f.File.Close()
	}
	return errors.Join(f.File.Close(), f.twin.Sync(), f.twin.Close())
}
