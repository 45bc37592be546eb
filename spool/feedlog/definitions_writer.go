package feedlog

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// minDefinitionsFile is how many bytes of new definitions a file takes before the next one is begun.
const minDefinitionsFile = 1 << 20

// definitionWriter stores the definitions of one Writer. Like the walsender that sends them, it keeps
// the latest one of each table in memory. An item is identified here by the log's end before it.
type definitionWriter struct {
	files  *definitionStore
	tables map[protocol.RelationID]*knownDefinition

	// copies are the file that is being written and its twin. The slice is empty until there is a definition.
	copies []vfs.File
	file   protocol.LSN
	// The file's size is fresh + carried, where carried counts the bytes that an earlier file has too.
	fresh, carried int64
	unsynced       bool
	// item is the last item that got a reference. All references of an item are to one file.
	item protocol.LSN
}

// knownDefinition is a table's latest definition.
type knownDefinition struct {
	Definition
	content []byte
	// usedBy is the last item that refers to it.
	usedBy protocol.LSN
}

func newDefinitionWriter(files *definitionStore) definitionWriter {
	return definitionWriter{files: files, tables: map[protocol.RelationID]*knownDefinition{}}
}

// define returns a reference to a definition that the upstream has sent within an item.
func (w *definitionWriter) define(table protocol.RelationID, messages [][]byte, item protocol.LSN) (Definition, error) {
	content := encodeMessages(messages)
	if len(content) == 0 || len(content) > maxDefinitionSize {
		return Definition{}, fmt.Errorf("the definition of relation %d has %d bytes, and must have 1 to %d",
			table, len(content), maxDefinitionSize)
	}
	known := w.tables[table]
	if known == nil || !bytes.Equal(known.content, content) {
		known = &knownDefinition{Definition: Definition{Table: table}, content: content}
		w.tables[table] = known
	}
	return w.use(known, true, item)
}

// use returns a reference to a known definition, which it stores first if the present file lacks it.
func (w *definitionWriter) use(known *knownDefinition, sent bool, item protocol.LSN) (Definition, error) {
	if item != w.item && w.wantsNewFile() {
		if err := w.beginFile(item); err != nil {
			return Definition{}, err
		}
	}
	w.item = item
	if known.place.size == 0 || known.place.file != w.file {
		if err := w.append(known); err != nil {
			return Definition{}, err
		}
	}
	known.Sent, known.usedBy = sent, item
	if sent {
		known.Since = item
	}
	return known.Definition, nil
}

// wantsNewFile reports whether the file is damaged, or may mostly have outdated versions, which a new file allows to be
// trimmed. The definitions that are still in use are written again, but never more bytes than were new.
func (w *definitionWriter) wantsNewFile() bool {
	return w.copies == nil || w.files.isLost(w.file) || w.fresh >= max(minDefinitionsFile, w.carried)
}

// beginFile syncs and closes the present file, and creates the one with the given name, and its twin.
func (w *definitionWriter) beginFile(file protocol.LSN) error {
	if err := errors.Join(w.sync(), w.close()); err != nil {
		return err
	}
	// Files from here on belong to items that were cut off, or never became durable.
	s := w.files
	if err := s.remove(slices.DeleteFunc(s.files(), func(other protocol.LSN) bool { return other < file })); err != nil {
		return err
	}
	w.file, w.fresh, w.carried = file, 0, 0
	s.setSize(file, 0)
	for _, path := range s.paths(file) {
		f, err := s.fs.Create(path, vfs.WriteCategoryUnspecified)
		if err != nil {
			return err
		}
		w.copies = append(w.copies, f)
	}
	return store.SyncDir(s.fs, s.dir)
}

// append writes a definition to the end of the file and of its twin, and notes its place. It does not sync them.
func (w *definitionWriter) append(known *knownDefinition) error {
	offset, size := w.fresh+w.carried, int64(len(known.content))
	for _, f := range w.copies {
		// A file may change the bytes that it is given.
		if _, err := f.WriteAt(bytes.Clone(known.content), offset); err != nil {
			return err
		}
	}
	if known.place.size == 0 {
		w.fresh += size
	} else {
		w.carried += size
	}
	checksum := crc32.Checksum(known.content, store.Castagnoli)
	known.place = definitionPlace{file: w.file, offset: offset, size: uint32(size), checksum: checksum}
	w.unsynced = true
	w.files.setSize(w.file, offset+size)
	return nil
}

// sync makes all definitions so far durable.
func (w *definitionWriter) sync() (err error) {
	if !w.unsynced {
		return nil
	}
	for _, f := range w.copies {
		err = errors.Join(err, f.SyncData())
	}
	w.unsynced = false
	return err
}

func (w *definitionWriter) close() (err error) {
	for _, f := range w.copies {
		err = errors.Join(err, f.Close())
	}
	w.copies = nil
	return err
}
