package salvage

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

const controlData = `Database system identifier:           7
Latest checkpoint location:           0/2000080
Latest checkpoint's REDO location:    0/2000028
Latest checkpoint's TimeLineID:       1
Time of latest checkpoint:            Fri Dec 25 17:38:58 2026
Minimum recovery ending location:     0/0
wal_level setting:                    logical
max_connections setting:              100
max_worker_processes setting:         8
max_wal_senders setting:              10
max_prepared_xacts setting:           0
max_locks_per_xact setting:           64
WAL block size:                       8192
Bytes per WAL segment:                16777216
`

// A backup that is accepted has a layout that WAL can be read by.
func FuzzBackupLabel(f *testing.F) {
	if err := new(backup).parse(controlData); err != nil {
		f.Fatal(err)
	}
	f.Add(controlData + "START WAL LOCATION: 0/2000028 (file 000000010000000000000002)\n" +
		"BACKUP FROM: primary\nSTART TIMELINE: 1\n")
	f.Add(controlData + "INCREMENTAL FROM LSN: 0/1000028\n")
	f.Fuzz(func(t *testing.T, text string) {
		var b backup
		err := b.parse(text)
		if err != nil && protocol.CodeOf(err) == "" || err == nil && (!b.SegmentSize.Valid() || b.PageSize == 0) {
			t.Errorf("got %+v, %v", b, err)
		}
	})
}
