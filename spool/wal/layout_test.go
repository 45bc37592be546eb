package wal

import (
	"bytes"
	"encoding/binary"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// A key lies between the bounds that a read of its chunk uses.
func FuzzChunkKey(f *testing.F) {
	f.Add(branch{Timeline: 3}.appendKey(nil, 0xFFE00000, time.UnixMicro(1<<50)))
	f.Fuzz(func(t *testing.T, key []byte) {
		c, err := decodeChunk(key, nil)
		if err != nil {
			if !damage.Is(err) || len(key) == chunkKeyLen {
				t.Error(err)
			}
			return
		}
		b := branch{Timeline: protocol.TimelineID(binary.BigEndian.Uint32(key))}
		if !bytes.Equal(b.appendKey(nil, c.start, c.received), key) || bytes.Compare(b.bound(c.start), key) >= 0 ||
			c.start < protocol.MaxLSN && bytes.Compare(key, b.bound(c.start+1)) >= 0 {
			t.Errorf("read as %+v", c)
		}
	})
}
