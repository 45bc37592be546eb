package feedlog

import "github.com/walrelay/walrelay/spool/damage"

// place says how far a block had been read. It is immutable, since a fork shares it.
type place struct {
	// size is the length of the block's content. Of that, contentLeft bytes at the end were unread, and so were
	// entriesLeft bytes of the open item before those.
	size, contentLeft, entriesLeft int
}

// Held returns about how many bytes Release would free.
func (r *Reader) Held() int { return max(cap(r.buf), len(r.content)) }

// Release drops the reader's copies of blocks, and makes the last entry invalid. The reader keeps its place, and reads
// the blocks again when it is next used.
func (r *Reader) Release() {
	switch {
	case len(r.at.content) > 0 || len(r.entries) > 0:
		r.released = &place{size: len(r.content), contentLeft: len(r.at.content), entriesLeft: len(r.entries)}
		r.next = r.at.cursor
	case len(r.ahead) > 0:
		r.next = r.ahead[0].cursor
	}
	r.at.content, r.content, r.entries, r.ahead, r.blocks, r.buf = nil, nil, nil, nil, nil, nil
}

// restore reads the block again that Release has dropped, if there is one.
func (r *Reader) restore(view *View) error {
	if r.released == nil {
		return nil
	}
	return r.reload(view)
}

// reload is the part of restore that is not inlined. After a failure the reader is still released.
func (r *Reader) reload(view *View) error {
	before, at := *r, *r.released
	found, err := r.load(view)
	// A cut or a repair replaces blocks.
	same := found && r.at.cursor == before.at.cursor && r.at.end == before.at.end &&
		r.at.received.UnixMicro() == before.at.received.UnixMicro() && len(r.content) == at.size
	if !same {
		*r = before
		if err == nil {
			err = r.failure(r.at.from, damage.ErrMissing)
		}
		return err
	}
	r.at.content, r.entries = r.content[at.size-at.contentLeft:], r.entriesOf(at.contentLeft, at.entriesLeft)
	r.released = nil
	return nil
}
