package feedlog

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	definitionsPrefix = "definitions-"
	// maxDefinitionSize is about ten times what a table of 1,600 columns needs, each with a long name and a type of its
	// own.
	maxDefinitionSize = 4 << 20
	// definitionCacheSize limits the bytes of the definitions that a log keeps in memory for its readers.
	definitionCacheSize = 1 << 20
	// maxCheckedDefinitions limits how many places an inspection remembers to have checked.
	maxCheckedDefinitions = 1 << 16
)

// definitionPlace is where a definition is stored.
type definitionPlace struct {
	// file is named for the log's end at the time when it was begun.
	file     protocol.LSN
	offset   int64
	size     uint32
	checksum uint32
}

// definitionStore is one feed's files of definitions. It is safe for concurrent use.
type definitionStore struct {
	fs       *store.Volume
	dir      string
	log      *zap.Logger
	readOnly bool

	// filesMu keeps a file from being removed or replaced while it is repaired.
	filesMu sync.Mutex

	mu sync.Mutex
	// sizes has the length of each file, which its twin has too.
	sizes map[protocol.LSN]int64
	// lost has the files in which a definition is damaged in both copies.
	lost map[protocol.LSN]bool
	// flawed has the paths of damaged files whose twins are sound, and that could not be repaired.
	flawed map[string]bool
	cache  map[definitionPlace][][]byte
	// cached is the sum of the sizes in cache.
	cached int
}

func openDefinitions(env store.Environment, dir string) (*definitionStore, error) {
	s := &definitionStore{
		fs: env.Volume, dir: dir, log: env.Log, readOnly: env.ReadOnly,
		sizes: map[protocol.LSN]int64{}, lost: map[protocol.LSN]bool{},
		flawed: map[string]bool{}, cache: map[definitionPlace][][]byte{},
	}
	names, err := s.fs.List(dir)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		digits, ours := strings.CutPrefix(strings.TrimPrefix(name, store.TwinPrefix), definitionsPrefix)
		file, err := strconv.ParseUint(digits, 16, 64)
		if !ours || err != nil {
			continue
		}
		info, err := s.fs.Stat(s.fs.PathJoin(dir, name))
		if err != nil {
			return nil, err
		}
		s.sizes[protocol.LSN(file)] = max(s.sizes[protocol.LSN(file)], info.Size())
	}
	return s, nil
}

// paths returns the path of a file and the path of its twin.
func (s *definitionStore) paths(file protocol.LSN) [2]string {
	name := fmt.Sprintf("%s%016x", definitionsPrefix, uint64(file))
	return [2]string{s.fs.PathJoin(s.dir, name), s.fs.PathJoin(s.dir, store.TwinPrefix+name)}
}

// files returns the names of the files, oldest first.
func (s *definitionStore) files() []protocol.LSN {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.sizes))
}

// size returns the bytes that the files and their twins take on disk.
func (s *definitionStore) size() (total uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, size := range s.sizes {
		total += 2 * uint64(size)
	}
	return total
}

func (s *definitionStore) isLost(file protocol.LSN) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lost[file]
}

func (s *definitionStore) setSize(file protocol.LSN, size int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sizes[file] = size
}

// trim removes the files that only items before start refer to. Before it removes any it calls
// syncTrim, which must see to it that no crash brings those items back.
func (s *definitionStore) trim(start protocol.LSN, syncTrim func() error) error {
	files := slices.DeleteFunc(s.files(), func(file protocol.LSN) bool { return file > start })
	if len(files) < 2 {
		return nil
	}
	if err := syncTrim(); err != nil {
		return err
	}
	return s.remove(files[:len(files)-1])
}

// remove deletes files with their twins.
func (s *definitionStore) remove(files []protocol.LSN) error {
	s.filesMu.Lock()
	defer s.filesMu.Unlock()
	for _, file := range files {
		for _, path := range s.paths(file) {
			if err := s.fs.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		s.mu.Lock()
		delete(s.sizes, file)
		delete(s.lost, file)
		s.dropCacheLocked()
		s.mu.Unlock()
	}
	return nil
}

func (s *definitionStore) dropCacheLocked() {
	clear(s.cache)
	s.cached = 0
}

// Definition returns the messages that an entry refers to, of which there is at least one. They must not be changed.
func (l *Log) Definition(d Definition) ([][]byte, error) { return l.definition(d, nil) }

// Definition is that of the reader's log. It waits for the archive as the reader does.
func (r *Reader) Definition(d Definition) ([][]byte, error) { return r.log.definition(d, r.wait) }

func (l *Log) definition(d Definition, wait archive.Waiter) (messages [][]byte, err error) {
	if !d.cold {
		err = l.db.WhileOpen(func() error {
			messages, err = l.definitions.get(d.place, l.definitions.read)
			return err
		})
	}
	switch view := l.View(); {
	case !d.cold && (!damage.Unreadable(err) || d.item >= view.Cached):
		err = l.health.Observe(d.item, err)
	case !d.cold && d.item < view.Start:
		err = damage.ErrMissing // The file went with the item.
	default:
		read := func(definitionPlace) ([]byte, error) { return l.coldDefinition(d, wait) }
		messages, err = l.definitions.get(d.place, read)
	}
	if err != nil {
		return nil, fmt.Errorf("read a feed at %s: %w", d.item, err)
	}
	return messages, nil
}

// get returns a definition's messages, from the cache or else from read.
func (s *definitionStore) get(place definitionPlace, read func(definitionPlace) ([]byte, error)) ([][]byte, error) {
	s.mu.Lock()
	messages, found := s.cache[place]
	s.mu.Unlock()
	if found {
		return messages, nil
	}
	content, err := read(place)
	if err == nil {
		messages, err = decodeMessages(content)
	}
	if err != nil || len(content) > definitionCacheSize {
		return messages, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cached+len(content) > definitionCacheSize {
		s.dropCacheLocked()
	}
	s.cache[place] = messages
	s.cached += len(content)
	return messages, nil
}

// read returns a definition from the disk. It reads both copies, and repairs a damaged one from the other.
func (s *definitionStore) read(place definitionPlace) ([]byte, error) {
	s.filesMu.Lock()
	defer s.filesMu.Unlock()
	var (
		sound  []byte
		flawed string
	)
	for _, path := range s.paths(place.file) {
		switch content, err := s.readCopy(path, place); {
		case err == nil:
			sound = content
		case damage.Unreadable(err):
			flawed = cmp.Or(flawed, path)
		default:
			return nil, err
		}
	}
	if sound == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.lost[place.file] = true
		return nil, store.Damagef("a table's definition cannot be read from %s, nor from its twin", flawed).
			WithHint("%s", store.RefetchHint)
	}
	if flawed != "" {
		s.repair(flawed, place, sound)
	}
	return sound, nil
}

var errDamagedDefinition error = store.Damagef("invalid definition of a table")

// readCopy reads a definition from one file, and checks it against the checksum in its reference.
func (s *definitionStore) readCopy(path string, place definitionPlace) ([]byte, error) {
	f, err := s.fs.Open(path)
	if err != nil {
		return nil, err
	}
	content := make([]byte, place.size)
	n, err := f.ReadAt(content, place.offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	if err == nil && (n < len(content) || crc32.Checksum(content, store.Castagnoli) != place.checksum) {
		err = errDamagedDefinition
	}
	return content, errors.Join(err, f.Close())
}

// repair writes a definition over its damaged copy. If that cannot be done now, the file is listed among the faults.
func (s *definitionStore) repair(path string, place definitionPlace, content []byte) {
	// On a full volume the write could wait, and with it every reader.
	if !s.readOnly && !s.fs.Cramped() {
		if err := s.overwrite(path, place.offset, content); err == nil {
			s.log.Warn("a file was damaged, and is mended from its twin; check the disk", zap.String("path", path))
			return
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flawed[path] = true
}

func (s *definitionStore) overwrite(path string, offset int64, content []byte) error {
	f, err := s.fs.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(bytes.Clone(content), offset)
	return errors.Join(err, f.Sync(), f.Close(), store.SyncDir(s.fs, s.dir))
}

// faults describes the damaged files that were found since the last call, and have not been repaired.
func (s *definitionStore) faults() (faults []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, path := range slices.Sorted(maps.Keys(s.flawed)) {
		faults = append(faults, path+" is missing, or has changed since it was written; "+
			"a running relay mends it from its twin when it reads it")
	}
	clear(s.flawed)
	return faults
}

// newCheck returns a function that checks a definition on the disk. The function remembers its recent results, since
// many items refer to one definition.
func (s *definitionStore) newCheck() func(definitionPlace) error {
	checked := map[definitionPlace]error{}
	return func(place definitionPlace) error {
		err, found := checked[place]
		if !found {
			if len(checked) == maxCheckedDefinitions {
				clear(checked)
			}
			_, err = s.read(place)
			checked[place] = err
		}
		return err
	}
}

func encodeMessages(messages [][]byte) (content []byte) {
	for _, message := range messages {
		content = appendSized(content, message)
	}
	return content
}

// decodeMessages splits a definition into its messages, which share the memory of content.
func decodeMessages(content []byte) (messages [][]byte, err error) {
	f := fields{rest: content}
	for len(f.rest) > 0 || messages == nil {
		message := f.sized()
		if len(message) == 0 {
			return nil, errDamagedDefinition
		}
		messages = append(messages, message)
	}
	return messages, nil
}
