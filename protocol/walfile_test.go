package protocol

import "testing"

func TestParseWALFile(t *testing.T) {
	for name, want := range map[string]WALFile{
		"0000000A00000001000000FF":                 {Kind: SegmentFile, Timeline: 10, high: 1, number: 255},
		"0000001F.history":                         {Kind: HistoryFile, Timeline: 31},
		"000000010000000000000002.partial":         {Kind: OtherFile, Timeline: 1, number: 2},
		"000000010000000000000002.00000028.backup": {Kind: OtherFile, Timeline: 1, number: 2},
	} {
		if got, err := ParseWALFile(name); got != want || err != nil {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
	for _, name := range []string{
		"", "%f", "pg_wal/RECOVERYXLOG", "0000000a00000001000000ff", "00000001", "00000002.history\n",
		"../00000002.history",
	} {
		if _, err := ParseWALFile(name); CodeOf(err) != InvalidName {
			t.Errorf("%q: got %v", name, err)
		}
	}
	if _, valid := (WALFile{number: 256}).Start(16 << 20); valid {
		t.Error("4 GB have only 256 segments of 16 MB")
	}
}

func FuzzParseWALFile(f *testing.F) {
	f.Add("0000000A0000000100000FFF")
	f.Add("0000001F.history")
	f.Fuzz(func(t *testing.T, name string) {
		const size SegmentSize = 1 << 20
		file, err := ParseWALFile(name)
		start, valid := file.Start(size)
		if err == nil && (file.Kind == SegmentFile && valid && size.FileName(file.Timeline, start) != name ||
			file.Kind == HistoryFile && file.Timeline.HistoryFileName() != name) {
			t.Errorf("%q was read as %+v", name, file)
		}
	})
}

func TestSegmentFill(t *testing.T) {
	const size = 1 << 20
	forked := History{{ID: 1}, {ID: 3, Begin: 2*size + 100}, {ID: 4, Begin: 4 * size}}
	// Timeline 3 comes of a recovery to a point before timeline 2 began.
	undone := History{{ID: 1}, {ID: 2, Begin: 2*size + 500}, {ID: 3, Begin: 2*size + 100}}
	for _, c := range []struct {
		what       string
		history    History
		timeline   TimelineID
		start, end LSN
		want       uint64
	}{
		{"whole, on an older timeline", forked, 1, size, 5 * size, size},
		{"before its timeline began", forked, 3, size, 5 * size, 0},
		{"the fork, under the older timeline", forked, 1, 2 * size, 5 * size, 100},
		{"the fork, under the newer timeline", forked, 3, 2 * size, 5 * size, size},
		{"the fork, before the newer timeline has anything", forked, 3, 2 * size, 2*size + 100, 0},
		{"after its timeline ended", forked, 1, 3 * size, 5 * size, 0},
		{"not in the history", forked, 2, 2 * size, 5 * size, 0},
		{"a fork at a boundary, under the older timeline", forked, 3, 4 * size, 5 * size, 0},
		{"before a fork at a boundary, under the newer timeline", forked, 4, 3 * size, 5 * size, 0},
		{"the last", forked, 4, 4 * size, 4*size + 7, 7},
		{"at the end", forked, 4, 5 * size, 5 * size, 0},
		{"the last that there can be", forked, 4, MaxLSN - size + 1, 5 * size, 0},
		{"a timeline that was undone", undone, 2, 2 * size, 5 * size, 0},
		{"its parent", undone, 1, 2 * size, 5 * size, 100},
	} {
		if got := c.history.SegmentFill(c.timeline, c.start, size, c.end); got != c.want {
			t.Errorf("%s: got %d, want %d", c.what, got, c.want)
		}
	}
}
