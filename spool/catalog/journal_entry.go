package catalog

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// entryFormat begins every JournalEntry. A release that raises it, adds a mirrored kind of record or changes the
// meaning of a record must also raise the version of the mirror protocol.
const entryFormat = 1

// JournalEntry is an encoded list of changes to the records that a mirror copies. It is immutable.
// The package comment has its format.
type JournalEntry []byte

func newJournalEntry() JournalEntry { return JournalEntry{entryFormat} }

// mirrored reports whether a mirror copies the records that the change affects.
func (c change) mirrored() bool { return kindSpecs[c.key.kind].mirrored }

// with appends a change to an entry that is being built.
func (e JournalEntry) with(c change) JournalEntry {
	e = append(e, byte(c.op), byte(c.key.kind))
	e = append(binary.AppendUvarint(e, uint64(len(c.key.name))), c.key.name...)
	return append(binary.AppendUvarint(e, uint64(len(c.value))), c.value...)
}

var errEntryCutShort = errors.New("the entry is cut short")

// decode returns the changes of an entry from another relay, or fails if any of them must not be stored.
// Their values share the entry's memory.
func (e JournalEntry) decode() (changes []change, err error) {
	if len(e) == 0 {
		return nil, errEntryCutShort
	}
	if e[0] != entryFormat {
		return nil, fmt.Errorf("unknown format %d", e[0])
	}
	for rest := []byte(e[1:]); len(rest) > 0; {
		var next change
		next, rest, err = cutChange(rest)
		if err != nil {
			return nil, err
		}
		if err := next.checkReceived(); err != nil {
			return nil, err
		}
		changes = append(changes, next)
	}
	return changes, nil
}

// cutChange decodes the change at the start of data, and returns what follows it.
func cutChange(data []byte) (c change, rest []byte, err error) {
	if len(data) < 2 {
		return change{}, nil, errEntryCutShort
	}
	name, rest, err := cutSized(data[2:])
	if err != nil {
		return change{}, nil, err
	}
	value, rest, err := cutSized(rest)
	key := recordKey{kind: recordKind(data[1]), name: string(name)}
	return change{op: changeOp(data[0]), key: key, value: value}, rest, err
}

// cutSized decodes a size and that many bytes at the start of data, and returns what follows them.
func cutSized(data []byte) (field, rest []byte, err error) {
	size, n := binary.Uvarint(data)
	if n <= 0 || size > uint64(len(data)-n) {
		return nil, nil, errEntryCutShort
	}
	return data[n:][:size], data[n:][size:], nil
}

// checkReceived fails unless a mirror may store a change that it was sent. A record that this release cannot
// decode would keep the mirror from starting after its promotion.
func (c change) checkReceived() error {
	if err := c.checkShape(); err != nil {
		return err
	}
	spec := kindSpecs[c.key.kind]
	if !spec.mirrored {
		return fmt.Errorf("record %.100q is not one that a mirror copies", c.key)
	}
	if c.op != opPut || spec.check == nil {
		return nil
	}
	if err := spec.check(c.value); err != nil {
		return fmt.Errorf("decode record %.100q: %w", c.key, err)
	}
	return nil
}
