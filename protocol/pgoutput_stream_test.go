package protocol

import (
	"bytes"
	"testing"
	"time"
)

func FuzzStreamControl(f *testing.F) {
	at := time.UnixMicro(1 << 50)
	for _, m := range []StreamControl{
		{Kind: OutStreamStart, XID: 7, First: true}, {Kind: OutStreamStop},
		{Kind: OutStreamAbort, XID: 7, SubXID: 8, Position: 9, Time: at},
		{Kind: OutStreamCommit, XID: 7, Position: 9, End: 10, Time: at},
	} {
		data := m.Append(nil, StreamingParallel)
		if got, err := ParseStreamControl(data); got != m || err != nil {
			f.Errorf("got %+v, %v; want %+v", got, err, m)
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, _, err := ParseStreamed(data); err == nil {
			CutStreamedXID(bytes.Clone(data))
		}
		m, err := ParseStreamControl(data)
		if err != nil || m.Kind != OutStreamCommit || m.Position == 0 {
			return
		}
		begin, commit := m.Whole()
		first, err := ParseOutput(begin)
		last, lastErr := ParseOutput(commit)
		if err != nil || lastErr != nil || first.Position != m.Position || last.End != m.End {
			t.Errorf("%+v becomes %+v, %v and %+v, %v", m, first, err, last, lastErr)
		}
	})
}
