package upstream

import (
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// FetchWAL asks the upstream to stop after burstSize bytes, and keeps what is already on its way up to burstLimit.
const (
	burstSize  = 4 << 20
	burstLimit = 8 << 20
)

// Log identifies the WAL that is wanted: its cluster, its history and its segment size.
type Log interface {
	SystemID() protocol.SystemID
	History() protocol.History
	SegmentSize() protocol.SegmentSize
}

// FetchWAL returns the WAL from pos on: at least one byte, and none from limit on. It reuses buf if that has room.
// It uses no slot, and leaves no walsender waiting.
func (c *Conn) FetchWAL(buf []byte, log Log, pos, limit protocol.LSN) ([]byte, error) {
	if err := c.Verify(log.SystemID(), log.History(), limit); err != nil {
		return nil, err
	}
	stream, err := c.Start("", pos, TimelineFor(log.History(), log.SegmentSize(), pos))
	if err != nil {
		return nil, err
	}
	buf, err = readBurst(stream, buf[:0], pos, min(limit.Since(pos), burstLimit))
	if err != nil {
		return nil, err
	}
	if len(buf) == 0 {
		return nil, fmt.Errorf("the upstream sent nothing at %s", pos)
	}
	return buf, stream.Finish()
}

// Fetcher returns FetchWAL for the WAL before limit. Each result is valid until the next call.
func (c *Conn) Fetcher(log Log, limit protocol.LSN) func(pos protocol.LSN) ([]byte, error) {
	var buf []byte
	return func(pos protocol.LSN) (_ []byte, err error) {
		buf, err = c.FetchWAL(buf, log, pos, limit)
		return buf, err
	}
}

// readBurst appends the WAL of whole messages to buf, up to most bytes. It cuts the last message short only if most
// is the caller's limit rather than burstLimit.
func readBurst(stream *Stream, buf []byte, pos protocol.LSN, most uint64) ([]byte, error) {
	for full := false; ; {
		event, err := stream.Next()
		// The upstream may lack the WAL that follows what is wanted.
		if errors.Is(err, ErrStreamEnd) || full && protocol.CodeOf(err) == protocol.UndefinedFile {
			return buf, nil
		}
		if err != nil {
			return buf, err
		}
		if event.IsKeepalive || full {
			continue
		}
		if event.WAL.Start != pos+protocol.LSN(len(buf)) {
			return buf, fmt.Errorf("the upstream sent WAL at %s out of order", event.WAL.Start)
		}
		room := most - uint64(len(buf))
		full = uint64(len(event.WAL.Data)) >= room
		if !full || most < burstLimit {
			buf = append(buf, event.WAL.Data[:min(uint64(len(event.WAL.Data)), room)]...)
		}
		if full || len(buf) >= burstSize {
			if err := stream.Stop(); err != nil {
				return buf, err
			}
		}
	}
}
