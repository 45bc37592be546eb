package archive

import (
	"encoding/binary"
	"sort"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

const headingSize = 24

// Piece is a stretch of a log on its way into the archive. The zero value is an empty one.
type Piece struct {
	entry    Entry
	frames   []byte
	headings []byte
}

// IdlePiece returns a piece for positions at which a feed has no item. They were received from first to last.
func IdlePiece(from, to protocol.LSN, first, last time.Time) *Piece {
	return &Piece{entry: Entry{From: Key{LSN: from}, To: Key{LSN: to}, First: first, Last: last}}
}

// Add compresses and appends a frame with the keys [from, to), which were received from first to last. It must begin
// where the frame before it ends. Add does not keep content.
func (p *Piece) Add(from, to Key, first, last time.Time, content []byte) {
	if len(p.headings) == 0 {
		p.entry.From, p.entry.First = from, first
	}
	before := len(p.frames)
	p.frames = encoder().EncodeAll(content, p.frames)
	p.headings = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(p.headings, uint64(from.LSN)), from.Part)
	p.headings = binary.BigEndian.AppendUint64(p.headings, uint64(first.UnixMicro()))
	p.headings = binary.BigEndian.AppendUint32(p.headings, uint32(len(p.frames)-before))
	p.entry.To, p.entry.Last, p.entry.Raw = to, last, p.entry.Raw+uint64(len(content))
}

// Entry describes the piece as far as it goes. It has no object yet.
func (p *Piece) Entry() Entry { return p.entry }

// finish returns the piece's object, or nil if the piece is idle. Nothing may be added afterwards.
func (p *Piece) finish() []byte {
	if len(p.headings) == 0 {
		return nil
	}
	return binary.BigEndian.AppendUint32(append(p.frames, p.headings...), uint32(len(p.headings)/headingSize))
}

// storedFrame is a frame of a piece that was fetched.
type storedFrame struct {
	from       Key
	received   time.Time
	compressed []byte
}

func parsePiece(name string, content []byte) (frames []storedFrame, err error) {
	invalid := damaged(name, "is not a piece of a log")
	if len(content) < 4 {
		return nil, invalid
	}
	rest := len(content) - 4
	size := int(binary.BigEndian.Uint32(content[rest:])) * headingSize
	if size == 0 || size > rest {
		return nil, invalid
	}
	data := content[:rest-size]
	for h := content[rest-size : rest]; len(h) > 0; h = h[headingSize:] {
		n := int(binary.BigEndian.Uint32(h[20:]))
		if n > len(data) {
			return nil, invalid
		}
		frames = append(frames, storedFrame{
			from:     Key{LSN: protocol.LSN(binary.BigEndian.Uint64(h)), Part: binary.BigEndian.Uint32(h[8:])},
			received: time.UnixMicro(int64(binary.BigEndian.Uint64(h[12:]))), compressed: data[:n],
		})
		data = data[n:]
	}
	return frames, nil
}

// Frame is the least part of a log that can be read from the archive. It is immutable.
type Frame struct {
	// Entry is that of the frame's piece. A frame of an idle entry has no content.
	Entry Entry
	// From is the frame's first key, and Received is when that was received. Of its content, only the keys before
	// Entry.To count.
	From     Key
	Received time.Time
	// History is the one that the content lies on.
	History protocol.History

	compressed []byte
}

// frameAt returns the frame that has a key of an entry.
func frameAt(e Entry, frames []storedFrame, key Key) Frame {
	f := frames[max(0, sort.Search(len(frames), func(i int) bool { return key.Before(frames[i].from) })-1)]
	return Frame{Entry: e, From: f.from, Received: f.received, compressed: f.compressed}
}

// AppendTo decompresses the frame's content.
func (f Frame) AppendTo(dst []byte) ([]byte, error) {
	content, err := decoder().DecodeAll(f.compressed, dst)
	if err != nil {
		return nil, f.Damaged()
	}
	return content, nil
}

// Damaged returns the error for a frame whose content makes no sense.
func (f Frame) Damaged() error { return damaged(f.Entry.Object.Name, "has an invalid frame") }
