package walrec

import "testing"

func TestAPruneRecordHasItsFlagsFirstFrom19On(t *testing.T) {
	for _, c := range []struct {
		major   int
		flags   [2]byte
		catalog bool
	}{{18, [2]byte{0, 2}, true}, {18, [2]byte{2, 0}, false}, {19, [2]byte{2, 0}, true}, {19, [2]byte{0, 2}, false}} {
		record, err := read(lay(88, heap2Manager, 0x20, []byte{255, 6, c.flags[0], c.flags[1], 77, 0, 0, 0}), 88).Next()
		cleanup, catalog := record.Event(c.major).(Cleanup)
		if err != nil || catalog != c.catalog || catalog && cleanup.Horizon != 77 {
			t.Errorf("%+v: got %+v, %v", c, cleanup, err)
		}
	}
}

// The bit that says so on PostgreSQL 19 is set in most pages of earlier versions.
func TestAPagesMagicNumberSaysWhichFlagMeansOverwritten(t *testing.T) {
	const magic19 = 0xD122
	long := lay(88, xactManager, 0, append([]byte{255, 100}, make([]byte, 100)...))
	for _, c := range []struct {
		magic, flags uint16
		overwritten  bool
	}{{magic18, 0x08, true}, {magic18, 0x04, false}, {magic19, 0x04, true}, {magic19, 0, false}} {
		wal := lay(152, storageManager, storageCreate, nil)
		copy(wal, long[:128])
		le.PutUint16(wal[128:], c.magic)
		le.PutUint16(wal[130:], c.flags)
		if record, err := read(wal, 88).Next(); (err == nil && record.Start == 152) != c.overwritten {
			t.Errorf("%+v: got %+v, %v", c, record, err)
		}
	}
}
