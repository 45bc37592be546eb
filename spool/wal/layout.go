package wal

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// chunkKeyLen covers the timeline, the first LSN and the time of receipt.
const chunkKeyLen = 20

// layout is the catalog's description of the log. Once stored it is immutable.
type layout catalog.WALLayout

// branch is a stretch of the log whose chunks have the same timeline in their keys.
type branch catalog.Branch

// branchAt returns the branch that contains the byte at pos, and where that branch ends.
func (l *layout) branchAt(pos protocol.LSN) (branch, protocol.LSN) {
	i, end := len(l.Branches)-1, protocol.MaxLSN
	for i > 0 && l.Branches[i].From > pos {
		i, end = i-1, l.Branches[i].From
	}
	return branch(l.Branches[i]), end
}

// branchesBefore returns a copy of the branches that begin before pos.
func (l *layout) branchesBefore(pos protocol.LSN) []catalog.Branch {
	return slices.DeleteFunc(slices.Clone(l.Branches), func(b catalog.Branch) bool { return b.From >= pos })
}

// reachingBackTo returns a copy of the layout in which a branch contains pos.
func (l *layout) reachingBackTo(pos protocol.LSN) *layout {
	next := *l
	if first := l.Branches[0]; pos < first.From {
		next.Branches = append([]catalog.Branch{{Timeline: first.Timeline, From: pos}}, l.Branches...)
	}
	return &next
}

// oldest returns the first position that the log has, in a remnant or not.
func (l *layout) oldest() protocol.LSN {
	if len(l.Remnants) > 0 {
		return l.Remnants[0].From
	}
	return l.Start
}

// bound returns a key that sorts just before any chunk of the log that starts at pos.
func (l *layout) bound(pos protocol.LSN) []byte {
	b, _ := l.branchAt(pos)
	return b.bound(pos)
}

// bound returns a key that sorts just before any chunk of the branch that starts at pos.
func (b branch) bound(pos protocol.LSN) []byte {
	return b.appendBound(make([]byte, 0, chunkKeyLen), pos)
}

// earliest returns the lowest position at which the chunk that contains pos may start.
func (b branch) earliest(pos protocol.LSN) protocol.LSN {
	return max(b.From, pos-min(pos, protocol.MaxWALPayload))
}

func (b branch) appendBound(dst []byte, pos protocol.LSN) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(dst, uint32(b.Timeline)), uint64(pos))
}

func (b branch) appendKey(dst []byte, start protocol.LSN, received time.Time) []byte {
	return binary.BigEndian.AppendUint64(b.appendBound(dst, start), uint64(received.UnixMicro()))
}

// chunk is one entry of the log. Its data belongs to the iterator it came from.
type chunk struct {
	start    protocol.LSN
	received time.Time
	data     []byte
}

func (c chunk) end() protocol.LSN { return c.start + protocol.LSN(len(c.data)) }

// chunkLen returns how many of n bytes at pos go into one chunk.
func chunkLen(size protocol.SegmentSize, pos protocol.LSN, n int) int {
	return min(protocol.CutWAL(pos, n), int(size.Next(pos)-pos))
}

func decodeChunk(key, value []byte) (chunk, error) {
	if len(key) != chunkKeyLen {
		return chunk{}, store.Damagef("invalid key %x", key)
	}
	return chunk{
		start:    protocol.LSN(binary.BigEndian.Uint64(key[4:])),
		received: time.UnixMicro(int64(binary.BigEndian.Uint64(key[12:]))),
		data:     value,
	}, nil
}
