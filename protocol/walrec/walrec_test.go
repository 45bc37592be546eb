package walrec

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

var small = Layout{SegmentSize: 1 << 20, PageSize: 64}

// lay puts a record at a position, over as many pages as it takes.
func lay(start protocol.LSN, manager, info byte, body []byte) (wal []byte) {
	record := append(make([]byte, headerLen), body...)
	le.PutUint32(record, uint32(len(record)))
	record[16], record[17] = info, manager
	le.PutUint32(record[crcAt:], checksum(record))
	wal = make([]byte, small.advance(start, len(record))+small.PageSize)
	last := small.advance(start, len(record)-1)
	for page := small.PageSize; int(page)+shortPageHeader <= len(wal) && page <= last; page += small.PageSize {
		le.PutUint64(wal[page+8:], uint64(page))
		if page > start {
			wal[page+2] = pageContinues
		}
	}
	for i, b := range record {
		wal[small.advance(start, i)] = b
	}
	return wal
}

func read(wal []byte, start protocol.LSN) *Reader {
	return NewReader(small, func(pos protocol.LSN) ([]byte, error) {
		if int(pos) >= len(wal) {
			return nil, ErrEnd
		}
		return wal[pos:], nil
	}, start)
}

func TestADisguiseLeavesAValidRecordWhereverPagesCutIt(t *testing.T) {
	for start := protocol.LSN(88); start < 128; start += 8 {
		wal := lay(start, btreeManager, 0x70, []byte{255, 9, 77, 0, 0, 0, 0, 0, 0, 0, 1})
		record, err := read(wal, start).Next()
		cleanup, _ := record.Event(18).(Cleanup)
		if err != nil || cleanup.Horizon != 77 {
			t.Fatalf("at %d: %+v, %v", start, cleanup, err)
		}
		for _, edit := range cleanup.Disguise {
			wal[edit.At] = edit.Value
		}
		reader := read(wal, start)
		record, err = reader.Next()
		if err != nil || record.Event(18) != nil {
			t.Errorf("disguised at %d: %+v, %v", start, record.Event(18), err)
		}
		if _, err := reader.Next(); !errors.Is(err, ErrEnd) {
			t.Errorf("after the record at %d: %v", start, err)
		}
		wal[cleanup.Disguise[4].At] ^= 1
		if _, err := read(wal, start).Next(); err == nil || errors.Is(err, ErrEnd) {
			t.Errorf("damaged at %d: %v", start, err)
		}
	}
}

// FuzzRecord gives each body a valid header, and so reaches the events.
func FuzzRecord(f *testing.F) {
	withData := func(data ...byte) []byte { return append([]byte{255, byte(len(data))}, data...) }
	for kind := range cleanupShapes {
		f.Add(kind.manager, kind.info, withData(bytes.Repeat([]byte{7}, 25)...))
	}
	for _, kind := range []recordKind{
		{standbyManager, standbyRunning}, {standbyManager, standbyLock},
		{xlogManager, xlogSwitch}, {xlogManager, xlogBackupEnd}, {xlogManager, xlogParameters},
		{storageManager, storageCreate}, {databaseManager, databaseDrop}, {tablespaceManager, tablespaceCreate},
	} {
		f.Add(kind.manager, kind.info, withData(append([]byte{1}, make([]byte, 23)...)...))
		f.Add(kind.manager, kind.info, withData(1))
	}
	// A commit with every part, each of one element.
	commit := le.AppendUint64(le.AppendUint32(make([]byte, 8), 0x11F), 5)
	for _, size := range []int{4, 12, 16, 16} {
		commit = append(le.AppendUint32(commit, 1), make([]byte, size)...)
	}
	f.Add(byte(xactManager), byte(0x80), withData(le.AppendUint32(commit, 9)...))
	// A block with a compressed image that has a hole, an origin, and a long length.
	f.Add(byte(heap2Manager), byte(0x10), slices.Concat(
		[]byte{0, 0x10, 0, 0, 1, 0, 0, 0, 0x05, 0, 0}, make([]byte, 16),
		[]byte{253, 1, 0, 254, 6, 0, 0, 0}, []byte{0xEE, 0, 10, 5, 0, 0, 0}))
	f.Fuzz(func(t *testing.T, manager, info byte, body []byte) {
		if len(body) > 1000 {
			return
		}
		for major := 16; major <= 18; major++ {
			wal := lay(88, manager, info, body)
			record, err := read(wal, 88).Next()
			if err != nil {
				return
			}
			if !bytes.Equal(record.raw[headerLen:], body) || !bytes.HasSuffix(body, record.data) || record.End <= record.Start {
				t.Fatalf("got %+v", record)
			}
			if xids := record.Subtransactions(major); len(xids) > len(body)/4 {
				t.Errorf("got the subtransactions %v", xids)
			}
			switch e := record.Event(major).(type) {
			case Outcome:
				if len(e.XIDs) == 0 || len(e.XIDs) > 1+len(body)/4 {
					t.Errorf("got %+v", e)
				}
			case Cleanup:
				for _, edit := range e.Disguise {
					wal[edit.At] = edit.Value
				}
				record, err = read(wal, 88).Next()
				if err != nil || record.Event(major) != nil {
					t.Errorf("disguised: %+v, %v", record.Event(major), err)
				}
			}
		}
	})
}

// Whatever the pages contain, records come in order and within them, however the source cuts them up.
func FuzzReader(f *testing.F) {
	long := lay(88, xactManager, 0, append([]byte{255, 100}, make([]byte, 100)...))
	f.Add(long, byte(3))
	f.Add(lay(88, xlogManager, xlogSwitch, nil), byte(0))
	// A crash cut the long record short, and the next page begins with another record.
	overwritten := lay(152, storageManager, storageCreate, nil)
	copy(overwritten, long[:128])
	overwritten[128+2] = pageOverwrites
	f.Add(overwritten, byte(60))
	f.Fuzz(func(t *testing.T, wal []byte, piece byte) {
		whole := read(wal, 88)
		pieces := NewReader(small, func(pos protocol.LSN) ([]byte, error) {
			data, err := whole.source(pos)
			return data[:min(len(data), 1+int(piece))], err
		}, 88)
		for {
			before := whole.Reached()
			record, err := whole.Next()
			other, otherErr := pieces.Next()
			if !reflect.DeepEqual(record, other) || fmt.Sprint(err) != fmt.Sprint(otherErr) {
				t.Fatalf("got %+v, %v, and in pieces %+v, %v", record, err, other, otherErr)
			}
			if err != nil {
				if whole.Reached() != before {
					t.Errorf("%v moved the reader", err)
				}
				return
			}
			if record.Start < before || record.End <= record.Start {
				t.Fatalf("got %+v after %s", record, before)
			}
			for i, b := range record.raw {
				if wal[small.advance(record.Start, i)] != b {
					t.Fatalf("byte %d of %+v is not the WAL's", i, record)
				}
			}
		}
	})
}
