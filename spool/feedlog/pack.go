package feedlog

import (
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
)

// archiveFrameSize is where a frame of the archive is cut, after the block that passes it.
const archiveFrameSize = 2 * blockSize

// Packer makes pieces for the archive of a span that the spool has. It is not safe for concurrent use.
type Packer struct {
	log  *Log
	span feedback.Span
	// next is the key of the log's next block. Its from can lie before the span.
	next cursor

	// content has the records of the frame that is being filled, which begins at from. It lacks idle, which is a block
	// without content that may grow yet, unless its end is zero.
	content     []byte
	from        cursor
	first, last time.Time
	idle        block
	idleSince   time.Time
	defined     map[definitionPlace]bool
	// hasItems says that the piece is not idle.
	hasItems bool
}

// Packer returns one for a span. No item may reach across its beginning, and a block must begin at its end.
func (l *Log) Packer(span feedback.Span) (*Packer, error) {
	b, err := l.blockAt(span.From)
	if err != nil {
		return nil, fmt.Errorf("read a feed at %s: %w", span.From, err)
	}
	return &Packer{log: l, span: span, next: cursor{from: b.from}, defined: map[definitionPlace]bool{}}, nil
}

// Done reports whether the whole span has been packed.
func (p *Packer) Done() bool { return p.next.from >= p.span.To }

// InItem reports whether the last piece has ended within a large item.
func (p *Packer) InItem() bool { return p.next.part > 0 }

// key returns the key that the next block has in the archive.
func (p *Packer) key() cursor {
	return cursor{from: min(max(p.next.from, p.span.From), p.span.To), part: p.next.part}
}

// Next returns the next piece, of about size bytes unless the span ends.
func (p *Packer) Next(size uint64) (*archive.Piece, error) {
	var piece archive.Piece
	beganInItem := p.InItem()
	ends := func() bool { return p.Done() || beganInItem && !p.InItem() }
	for p.hasItems = false; !ends() && piece.Entry().Raw < size; {
		p.content, p.from, p.first = p.content[:0], p.key(), time.Time{}
		clear(p.defined)
		if err := p.fillFrame(ends); err != nil {
			return nil, fmt.Errorf("read a feed at %s: %w", p.next.from, p.log.health.Observe(p.next.from, err))
		}
		piece.Add(p.from.archiveKey(), p.key().archiveKey(), p.first, p.last, p.content)
	}
	if e := piece.Entry(); !p.hasItems {
		return archive.IdlePiece(e.From.LSN, e.To.LSN, e.First, e.Last), nil
	}
	return &piece, nil
}

// fillFrame adds blocks until the frame is full, or the piece ends.
func (p *Packer) fillFrame(ends func() bool) error {
	defer p.closeIdle()
	return p.log.db.Scan(p.next.key(), cursor{from: p.span.To}.key(), func(iter *pebble.Iterator) error {
		for valid := iter.First(); len(p.content) < archiveFrameSize && !ends(); valid = iter.Next() {
			if !valid {
				return damage.ErrMissing
			}
			b, err := decodeBlock(iter)
			if err == nil && b.cursor != p.next {
				err = damage.ErrMissing
			}
			if err == nil {
				err = p.add(b)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// add appends a block, as far as it lies within the span.
func (p *Packer) add(b block) (err error) {
	next := b.next()
	if b.whole() {
		b, err = b.within(p.span.From, p.span.To, p.log.describer())
	}
	if err == nil {
		err = checkBlock(b, p.log.describer(), p.define)
	}
	if err != nil {
		return err
	}
	b.from, p.next, p.last = max(b.from, p.span.From), next, b.received
	if p.first.IsZero() {
		p.first = b.received
	}
	if len(b.content) == 0 && p.idle.end != 0 && b.received.Sub(p.idleSince) < time.Second {
		p.idle.end, p.idle.received = b.end, b.received
		return nil
	}
	p.closeIdle()
	if len(b.content) == 0 {
		p.idle, p.idleSince = b, b.received
	} else {
		p.content, p.hasItems = appendBlockRecord(p.content, b), true
	}
	return nil
}

func (p *Packer) closeIdle() {
	if p.idle.end != 0 {
		p.content, p.idle = appendBlockRecord(p.content, p.idle), block{}
	}
}

// define adds a definition to the frame, unless that has it.
func (p *Packer) define(place definitionPlace) error {
	if p.defined[place] {
		return nil
	}
	messages, err := p.log.definitions.get(place, p.log.definitions.read)
	if err == nil {
		p.content, p.defined[place] = appendDefinitionRecord(p.content, place, encodeMessages(messages)), true
	}
	return err
}
