package store

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/spool/damage"
)

// fits reports whether content begins with the bytes that the stamp was made of.
func (st stamp) fits(content []byte) bool {
	return int64(len(content)) >= st.length && crc32.Checksum(content[:st.length], Castagnoli) == st.checksum
}

// load reads the seal file, and reports whether it is valid. A damaged seal yields no stamps.
func (s *sealedFS) load(log *zap.Logger) (valid bool, err error) {
	content, err := ReadFile(s.FS, s.path(sealFile))
	if damage.Unreadable(err) {
		return false, failingDisk(err)
	} else if err != nil {
		return false, err
	}
	s.stamps, valid = decodeSeal(content)
	if !valid {
		log.Error("a seal is damaged, so damage to its database's log or MANIFEST may go unnoticed at this start",
			zap.String("path", s.path(sealFile)))
	}
	return valid, nil
}

// failingDisk returns the error for a file that the disk cannot read. Such a file is not repaired, since its content
// may be sound.
func failingDisk(readErr error) error {
	return Damagef("%v", readErr).
		WithHint("Nothing was changed. Check the disk, and if need be copy the data directory to another.")
}

// broken returns the stamps that their files no longer fit. The database may be in use.
func (s *sealedFS) broken() (broken []stamp, err error) {
	s.mu.Lock()
	stamps := slices.Clone(s.stamps)
	s.mu.Unlock()
	for _, st := range stamps {
		content, err := ReadFile(s.FS, s.path(st.name))
		if err != nil && !damage.Unreadable(err) {
			return nil, err
		}
		s.mu.Lock()
		if !st.fits(content) && slices.ContainsFunc(s.stamps, func(now stamp) bool { return now.name == st.name }) {
			broken = append(broken, st)
		}
		s.mu.Unlock()
	}
	return broken, nil
}

// repair restores each broken file from its twin, or else cuts it at the damage, before Pebble sees it. The damaged
// originals are kept in keepDir. It reports whether writes may be missing.
func (s *sealedFS) repair(keepDir string, log *zap.Logger) (lossy bool, err error) {
	broken, err := s.broken()
	for _, st := range broken {
		path := s.path(st.name)
		content, readErr := ReadFile(s.FS, path)
		twin, _ := ReadFile(s.FS, s.path(TwinPrefix+st.name)) // A twin that cannot be read does not fit the stamp.
		kept := s.PathJoin(keepDir, fmt.Sprintf("%d-%s-%s", time.Now().UnixMilli(), s.PathBase(s.dir), st.name))
		switch _, statErr := s.Stat(path); {
		case st.fits(content): // The file could be read this time.
		case readErr != nil:
			return false, failingDisk(readErr)
		case st.fits(twin):
			log.Warn("a file is damaged, and is mended from its twin",
				zap.String("path", path), zap.String("kept_as", kept))
			if len(content) >= len(twin) { // After a power cut more may have been synced than the seal says.
				twin = slices.Concat(twin[:st.length], content[st.length:])
			} else {
				lossy = true // The file may have had synced writes that the twin lacks.
			}
			err = s.replace(path, twin, kept)
		case isManifest(st.name) && errors.Is(statErr, fs.ErrNotExist):
			// A crash came before the file's directory entry was synced. If Pebble needs the file, it fails to open.
			err = s.unseal(path)
		case s.hasTwin(st.name):
			return false, Damagef("%s and its twin are both missing, or have changed since they were written", path).
				WithHint(LostHint)
		default:
			log.Error("a log of Pebble's is damaged; what follows the damage in it is missing from the spool",
				zap.String("path", path), zap.String("kept_as", kept))
			lossy = true
			err = s.replace(path, wholeRecords(st.name, content), kept)
			if err == nil {
				err = s.unseal(path)
			}
		}
		if err != nil {
			return false, err
		}
	}
	return lossy, err
}

// SealFaults describes each log file and MANIFEST that no longer fits the seal, and what the next start will do about
// it.
func (db *Database) SealFaults() (faults []string, err error) {
	broken, err := db.seal.broken()
	for _, st := range broken {
		remedy := "the next start drops what follows the damage, unless it is in a table by then"
		if twin, _ := ReadFile(db.seal.FS, db.seal.path(TwinPrefix+st.name)); st.fits(twin) {
			remedy = "the next start mends it from its twin"
		} else if db.seal.hasTwin(st.name) {
			remedy = "so is its twin, and the relay will not start again"
		}
		faults = append(faults, fmt.Sprintf("%s is missing, or has changed since it was written; %s",
			db.seal.path(st.name), remedy))
	}
	return faults, err
}

// replace durably gives a file new content, and keeps the old file as keepAs.
func (s *sealedFS) replace(path string, content []byte, keepAs string) error {
	if err := s.MkdirAll(s.PathDir(keepAs), 0o700); err != nil {
		return err
	}
	if err := s.Link(path, keepAs); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := SyncDir(s.FS, s.PathDir(keepAs)); err != nil {
		return err
	}
	return WriteFile(s.FS, path, content)
}
