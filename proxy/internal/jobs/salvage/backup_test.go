package salvage

import (
	"encoding/binary"
	"hash/crc32"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// sealed returns a control file of a major version that begins with fields, and has a checksum that fits.
func sealed(major int, fields []byte) []byte {
	layout, content := controlLayouts[major], make([]byte, controlFileSize)
	copy(content, fields)
	binary.LittleEndian.PutUint32(content[controlVersionAt:], layout.version)
	binary.LittleEndian.PutUint32(content[layout.checksum:], crc32.Checksum(content[:layout.checksum], castagnoli))
	return content
}

func soundControl(major int) []byte {
	layout, fields := controlLayouts[major], make([]byte, 512)
	binary.LittleEndian.PutUint32(fields[layout.pageSize:], 8192)
	binary.LittleEndian.PutUint32(fields[layout.segmentSize:], 16<<20)
	return sealed(major, fields)
}

func TestAControlFileIsRefusedWithTheCause(t *testing.T) {
	for major := oldestMajor; major <= newestMajor; major++ {
		if err := (&backup{major: major}).parseControl(soundControl(major)); err != nil {
			t.Errorf("PostgreSQL %d: %v", major, err)
		}
	}
	damaged := soundControl(18)
	damaged[redoAt]++
	for cause, content := range map[string][]byte{
		"8192 bytes": soundControl(18)[:100], "version 1700": soundControl(17), "checksum": damaged,
		"segments of 0 bytes": sealed(18, nil),
	} {
		if err := (&backup{major: 18}).parseControl(content); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v", cause, err)
		}
	}
}

// A backup that is accepted has a layout that WAL can be read by.
func FuzzBackupLabel(f *testing.F) {
	f.Add(soundControl(newestMajor)[:512], "START WAL LOCATION: 0/2000028 (file 000000010000000000000002)\n"+
		"BACKUP FROM: primary\nSTART TIMELINE: 1\n")
	f.Add(soundControl(newestMajor)[:512], "INCREMENTAL FROM LSN: 0/1000028\n")
	f.Fuzz(func(t *testing.T, control []byte, label string) {
		b := backup{major: newestMajor}
		err := b.parseControl(sealed(b.major, control))
		if err == nil {
			err = b.parseLabel(label)
		}
		if err != nil && protocol.CodeOf(err) == "" || err == nil && (!b.SegmentSize.Valid() || b.PageSize == 0) {
			t.Errorf("got %+v, %v", b, err)
		}
	})
}
