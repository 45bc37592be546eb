package protocol

import (
	"bytes"
	"testing"
	"time"
)

func TestARollbackOfAPreparedTransactionLiesAtItsLastByte(t *testing.T) {
	at := time.UnixMicro(1_800_000_000_000_000)
	data := appendTime(appendTime(appendLSNs([]byte("r\x00"), 100, 200), at.Add(-time.Hour)), at)
	data = append(data, "\x00\x00\x00\x07name\x00"...)

	m, err := ParseTwoPhase(data)

	if err != nil || m.Position != 199 || m.End != 200 || !m.Time.Equal(at) || m.XID != 7 || m.GID != "name" {
		t.Errorf("got %+v, %v", m, err)
	}
	for n := range data {
		if m, err := ParseTwoPhase(data[:n]); err == nil {
			t.Errorf("%d bytes of it gave %+v", n, m)
		}
	}
}

func FuzzTwoPhase(f *testing.F) {
	for _, kind := range []OutputKind{OutBeginPrepare, OutPrepare, OutCommitPrepared, OutStreamPrepare} {
		f.Add(TwoPhaseMessage{Kind: kind, Position: 100, End: 200, Time: time.Now(), XID: 7, GID: "name"}.Append(nil))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := ParseTwoPhase(data)
		if err != nil || m.Kind == OutRollbackPrepared {
			return
		}
		encoded := m.Append(nil)
		again, err := ParseTwoPhase(encoded)
		if err != nil || !bytes.Equal(again.Append(nil), encoded) || again.Position != m.Position || again.GID != m.GID {
			t.Errorf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
