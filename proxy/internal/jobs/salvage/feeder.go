package salvage

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// feeder writes WAL into the scratch server's pg_wal. The server replays all that is written, and waits at the zeros
// that follow.
type feeder struct {
	scratch scratch
	wal     walSource
	read    walrec.Source
	// The WAL before pos is written. file is the segment that has its last byte.
	pos  protocol.LSN
	file *os.File
	// edits are the changes to the WAL's bytes that are yet to be made, in LSN order.
	edits []walrec.Edit
}

func newFeeder(s scratch, wal walSource, start protocol.LSN) *feeder {
	return &feeder{scratch: s, wal: wal, read: wal.reader(), pos: wal.size.Floor(start)}
}

// feedTo writes the WAL up to end, with the edits applied.
func (f *feeder) feedTo(ctx context.Context, end protocol.LSN) error {
	for size := f.wal.size; f.pos < end; {
		if size.Floor(f.pos) == f.pos {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			if err := f.nextSegment(); err != nil {
				return err
			}
		}
		data, err := f.read(f.pos)
		if errors.Is(err, walrec.ErrEnd) {
			return f.wal.gap(f.pos)
		} else if err != nil {
			return err
		}
		data = data[:min(uint64(len(data)), min(end, size.Next(f.pos)).Since(f.pos))]
		for next := f.pos + protocol.LSN(len(data)); len(f.edits) > 0 && f.edits[0].At < next; f.edits = f.edits[1:] {
			data[f.edits[0].At-f.pos] = f.edits[0].Value
		}
		if _, err := f.file.WriteAt(data, int64(f.pos-size.Floor(f.pos))); err != nil {
			return err
		}
		f.pos += protocol.LSN(len(data))
	}
	return nil
}

// nextSegment creates the segment file for pos, and links it under the name of each timeline within the segment. Replay
// looks for the last timeline's name, and decoding for that of the timeline that replay is on.
func (f *feeder) nextSegment() (err error) {
	const draft = "pg_wal/next"
	size := f.wal.size
	if err := f.close(); err != nil {
		return err
	}
	if err := checkSpace(f.scratch.dir, uint64(size)); err != nil {
		return err
	}
	if f.file, err = f.scratch.create(draft); err != nil {
		return err
	}
	err = f.file.Truncate(int64(size))
	for _, timeline := range f.wal.history {
		if err == nil && timeline.ID >= f.wal.history.At(f.pos) && timeline.ID <= f.wal.history.At(size.Next(f.pos)-1) {
			err = os.Link(f.scratch.path(draft), f.scratch.path("pg_wal/"+size.FileName(timeline.ID, f.pos)))
		}
	}
	return cmp.Or(err, os.Remove(f.scratch.path(draft)))
}

func (f *feeder) close() error {
	file := f.file
	f.file = nil
	if file == nil {
		return nil
	}
	return file.Close()
}
