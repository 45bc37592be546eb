package feedlog

import (
	"encoding/binary"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
)

// frame is the content of a frame of the archive. The package comment has its format.
type frame struct {
	blocks      []block
	definitions map[definitionPlace][]byte
}

// The tags of a frame's records.
const (
	recordBlock      = 1
	recordDefinition = 2
)

func (c cursor) archiveKey() archive.Key { return archive.Key{LSN: c.from, Part: c.part} }

func appendBlockRecord(dst []byte, b block) []byte {
	dst = append(append(dst, recordBlock), b.key()...)
	return b.appendValue(binary.AppendUvarint(dst, uint64(len(b.content)+blockTrailerLen)))
}

func appendDefinitionRecord(dst []byte, place definitionPlace, content []byte) []byte {
	dst = append(dst, recordDefinition)
	for _, field := range [...]uint64{uint64(place.file), uint64(place.offset), uint64(place.checksum)} {
		dst = binary.AppendUvarint(dst, field)
	}
	return appendSized(dst, content)
}

// decodeFrame decompresses a frame into buf, which it returns. The blocks are appended to blocks, and refer to buf. The
// frame of an idle entry becomes one block without content.
func decodeFrame(stored archive.Frame, blocks []block, buf []byte) (decoded frame, _ []byte, err error) {
	if e := stored.Entry; e.Idle() {
		idle := block{cursor: cursor{from: e.From.LSN}, end: e.To.LSN, received: e.Last, cold: true}
		return frame{blocks: append(blocks, idle)}, buf, nil
	}
	buf, err = stored.AppendTo(buf[:0])
	if err != nil {
		return frame{}, nil, err
	}
	decoded = frame{blocks: blocks, definitions: map[definitionPlace][]byte{}}
	for f := (fields{rest: buf}); len(f.rest) > 0 && err == nil; {
		switch f.uint8() {
		case recordBlock:
			var b block
			b, err = parseBlock(f.take(blockKeyLen), f.sized())
			b.cold = true
			decoded.blocks = append(decoded.blocks, b)
		case recordDefinition:
			place := definitionPlace{file: protocol.LSN(f.uvarint()), offset: int64(f.uvarint()), checksum: uint32(f.uvarint())}
			content := f.sized()
			place.size = uint32(len(content))
			decoded.definitions[place] = content
		default:
			f.short = true
		}
		if f.short {
			err = stored.Damaged()
		}
	}
	if err != nil || len(decoded.blocks) == 0 {
		return frame{}, nil, stored.Damaged()
	}
	return decoded, buf, nil
}

// find returns the number of the frame's last block that does not come after a key, or -1.
func (f frame) find(key archive.Key) int {
	i := len(f.blocks) - 1
	for i >= 0 && key.Before(f.blocks[i].archiveKey()) {
		i--
	}
	return i
}

// within returns a whole block without the positions outside [from, to). No item may reach across either.
func (b block) within(from, to protocol.LSN, describe protocol.ItemDescriber) (block, error) {
	if from <= b.from && b.end <= to {
		return b, nil
	}
	first, end := 0, 0
	for rest := b; len(rest.content) > 0; {
		item, _, err := rest.takeItem(describe)
		if err != nil {
			return b, err
		}
		if item.Position >= to {
			break
		}
		end = len(b.content) - len(rest.content)
		if item.Position < from {
			first = end
		}
	}
	b.from, b.end, b.content = max(b.from, from), min(b.end, to), b.content[first:end]
	return b, nil
}
