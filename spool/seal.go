package spool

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
	// maxStamps fit a seal, and are more than the logs that a database needs at a time.
	maxStamps    = 10
	maxStampName = 24
	// sealDelay is how far the seal may lag behind a log that has no twin.
	sealDelay = 50 * time.Millisecond

	logSuffix      = ".log"
	manifestPrefix = "MANIFEST-"
	twinPrefix     = "twin-"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// stamp says how a file begins. That much of it has been synced.
type stamp struct {
	name     string
	length   int64
	checksum uint32
}

func encodeSeal(dst []byte, stamps []stamp) []byte {
	dst = dst[:0]
	for _, s := range stamps {
		dst = fmt.Appendf(dst, "%s %d %08x\n", s.name, s.length, s.checksum)
	}
	dst = fmt.Appendf(dst, "%08x\n", crc32.Checksum(dst, castagnoli))
	return append(dst, make([]byte, sealSize-len(dst))...)
}

// decodeSeal takes an unwritten seal for an empty one.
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
// The seal itself is synced only before a file that it names goes away. After a power cut
// it may therefore say less than was synced, but never more. For a log without a twin it is also up to sealDelay late.
type sealedFS struct {
	vfs.FS
	dir string
	// twinLogs gives the logs a twin, as every MANIFEST has: a copy to mend it from.
	twinLogs bool

	mu     sync.Mutex
	stamps []stamp
	// file is nil until the seal is first written.
	file vfs.File
	buf  []byte
	// due is set while the file lags behind the stamps.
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

func (s *sealedFS) hasTwin(name string) bool {
	return isManifest(name) || s.twinLogs && strings.HasSuffix(name, logSuffix)
}

func (s *sealedFS) watch(path string, f vfs.File, err error) (vfs.File, error) {
	name := s.PathBase(path)
	if err != nil || !isManifest(name) && !strings.HasSuffix(name, logSuffix) {
		return f, err
	}
	sealed := &sealedFile{File: f, seal: s, written: stamp{name: name}}
	if s.hasTwin(name) {
		if sealed.twin, err = s.FS.Create(s.path(twinPrefix+name), vfs.WriteCategoryUnspecified); err != nil {
			return nil, errors.Join(err, f.Close())
		}
	}
	// Pebble syncs a MANIFEST's name only along with that of the marker which points to it. A power cut could leave the marker alone.
	if isManifest(name) {
		if err := syncDir(s.FS, s.dir); err != nil {
			return nil, errors.Join(err, sealed.Close())
		}
	}
	return sealed, nil
}

// unseal durably forgets a file, and removes its twin.
func (s *sealedFS) unseal(path string) (err error) {
	name := s.PathBase(path)
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.stamps, func(st stamp) bool { return st.name == name }); i >= 0 {
		s.stamps = slices.Delete(s.stamps, i, i+1)
		err = s.storeLocked(true)
	}
	if err == nil && s.hasTwin(name) {
		if err = s.FS.Remove(s.path(twinPrefix + name)); errors.Is(err, fs.ErrNotExist) {
			return nil
		}
	}
	return err
}

func (s *sealedFS) put(st stamp) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.stamps, func(other stamp) bool { return other.name == st.name }); i >= 0 {
		s.stamps[i] = st
		if s.hasTwin(st.name) {
			return s.storeLocked(false)
		}
		// A consumer's commit may be waiting for this sync.
		if s.due == nil {
			s.due = time.AfterFunc(sealDelay, s.catchUp)
		}
		return nil
	}
	// The oldest log is only waiting to be reused.
	full := len(s.stamps) == maxStamps
	if full {
		oldest := max(0, slices.IndexFunc(s.stamps, func(other stamp) bool { return !isManifest(other.name) }))
		s.stamps = slices.Delete(s.stamps, oldest, oldest+1)
	}
	s.stamps = append(s.stamps, st)
	return s.storeLocked(full)
}

func (s *sealedFS) catchUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.due != nil {
		_ = s.storeLocked(false) // A seal may always say less.
	}
}

func (s *sealedFS) storeLocked(durably bool) (err error) {
	if s.due != nil {
		s.due.Stop()
		s.due = nil
	}
	if s.file == nil {
		if s.file, err = s.OpenReadWrite(s.path(sealFile), vfs.WriteCategoryUnspecified); err != nil {
			return err
		}
	}
	s.buf = encodeSeal(s.buf, s.stamps)
	if _, err = s.file.WriteAt(s.buf, 0); err != nil || !durably {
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

// sealedFile is written from its beginning, by one goroutine at a time.
type sealedFile struct {
	vfs.File
	seal    *sealedFS
	written stamp
	// twin may be nil. It is synced only at the end: it matters only if a crash and damage come together.
	twin vfs.File
}

func (f *sealedFile) Write(p []byte) (int, error) {
	f.written.length, f.written.checksum = f.written.length+int64(len(p)), crc32.Update(f.written.checksum, castagnoli, p)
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
