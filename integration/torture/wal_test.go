//go:build torture

package torture

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jackc/pglogrepl"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

const segment protocol.SegmentSize = 1 << 20

// timelines records where each timeline begins, and which directory has the WAL files that its primary wrote.
type timelines struct {
	mu       sync.RWMutex
	all      []timeline
	compared atomic.Int64
}

type timeline struct {
	id    protocol.TimelineID
	begin protocol.LSN
	dir   string
}

// resume returns the timeline and position at which a consumer at pos goes on. A consumer that has part of a
// record past a fork goes back to the fork.
func (ts *timelines) resume(id protocol.TimelineID, pos protocol.LSN) (protocol.TimelineID, protocol.LSN) {
	ts.mu.RLock()
	defer ts.mu.RUnlock()
	if id == 0 { // A new consumer.
		for id = 1; int(id) < len(ts.all) && ts.all[id].begin <= pos; {
			id++
		}
	}
	if int(id) < len(ts.all) && ts.all[id].begin <= pos {
		return id + 1, ts.all[id].begin
	}
	return id, pos
}

// compare returns an error unless data equals the WAL that the primary wrote at pos on the timeline id.
func (ts *timelines) compare(id protocol.TimelineID, pos protocol.LSN, data []byte) error {
	ts.mu.RLock()
	defer ts.mu.RUnlock()
	for len(data) > 0 {
		f, err := os.Open(filepath.Join(ts.all[id-1].dir, segment.FileName(id, pos)))
		if err != nil {
			return err
		}
		written := make([]byte, min(len(data), int(segment.Next(pos)-pos)))
		_, err = f.ReadAt(written, int64(pos-segment.Floor(pos)))
		if err = errors.Join(err, f.Close()); err != nil {
			return err
		}
		if !bytes.HasPrefix(data, written) {
			return fmt.Errorf("%d bytes at %s on timeline %d are not those in the primary's file", len(written), pos, id)
		}
		pos, data = pos+protocol.LSN(len(written)), data[len(written):]
		ts.compared.Add(int64(len(written)))
	}
	return nil
}

// follow records a promotion. It links the former primary's WAL files into archive, and returns where the
// timeline of its heir begins.
func (ts *timelines) follow(archive string, heir *harness.Server) (fork protocol.LSN, err error) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	last := &ts.all[len(ts.all)-1]
	files, _ := filepath.Glob(filepath.Join(last.dir, "0*"))
	for _, path := range files {
		err = errors.Join(err, os.Link(path, filepath.Join(archive, filepath.Base(path))))
	}
	last.dir = archive
	if len(ts.all) > 1 { // An audit has come between the promotions.
		err = errors.Join(err, os.RemoveAll(ts.all[len(ts.all)-2].dir))
	}
	next := timeline{id: last.id + 1, dir: filepath.Join(heir.Dir, "pg_wal")}
	history, unread := os.ReadFile(filepath.Join(next.dir, next.id.HistoryFileName()))
	if err = errors.Join(err, unread); err != nil {
		return 0, err
	}
	lines := strings.Split(strings.TrimSpace(string(history)), "\n")
	next.begin, err = protocol.ParseLSN(strings.Fields(lines[len(lines)-1])[1])
	ts.all = append(ts.all, next)
	return next.begin, err
}

// walReader checks a physical stream: it must have no gap, and each byte must equal that in the primary's file.
type walReader struct{ *tap }

func (t *tap) startWAL() (reader, string) {
	t.update(func() { t.timeline, t.pos = t.timelines.resume(t.timeline, t.pos) })
	return walReader{t}, fmt.Sprintf("START_REPLICATION SLOT %s PHYSICAL %s TIMELINE %d", t.slot, t.pos, t.timeline)
}

func (r walReader) data(m pglogrepl.XLogData) (protocol.LSN, error) {
	if protocol.LSN(m.WALStart) != r.pos {
		return 0, fmt.Errorf("got WAL at %s after that before %s", m.WALStart, r.pos)
	}
	if err := r.timelines.compare(r.timeline, r.pos, m.WALData); err != nil {
		return 0, err
	}
	r.update(func() { r.pos += protocol.LSN(len(m.WALData)) })
	return r.pos, nil
}

func (r walReader) keepalive(protocol.LSN) protocol.LSN { return r.pos }
