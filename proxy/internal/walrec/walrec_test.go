package walrec

import (
	"errors"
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
	for page := small.PageSize; int(page)+shortPageHeader <= len(wal) && page <= small.advance(start, len(record)-1); page += small.PageSize {
		if le.PutUint64(wal[page+8:], uint64(page)); page > start {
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
		if record, err = reader.Next(); err != nil || record.Event(18) != nil {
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

func FuzzRecord(f *testing.F) {
	f.Add(byte(xactManager), byte(0x80), []byte{255, 20, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 9, 0, 0, 0})
	f.Add(byte(heap2Manager), byte(0x10), append(make([]byte, 20), 255, 6, 0, 10, 5, 0, 0, 0))
	f.Fuzz(func(t *testing.T, manager, info byte, body []byte) {
		_, _ = read(append(make([]byte, 88), body...), 88).Next()
		record, err := read(lay(88, manager, info, body), 88).Next()
		if err != nil {
			return
		}
		if record.Event(16); record.End <= record.Start || len(record.data) > len(body) {
			t.Errorf("got %+v", record)
		}
		record.Event(18)
	})
}
