package sender

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// opaqueEditor takes out of an opaque plugin's messages what one connection has not asked for.
type opaqueEditor struct {
	// dialect is that of the source, and nil for pgoutput.
	dialect protocol.Dialect
	omit    protocol.Omissions
	// putOff is the begin of the transaction that is being sent, for as long as that waits for a change.
	putOff []byte
	buf    []byte
}

// addOpaque appends a message of an opaque plugin, or its first piece. No message that is long is ever omitted.
func (w *itemWriter) addOpaque(part *queue.Part) {
	e := &w.opaque
	edited := e.dialect.Edit(e.buf, part.Data, e.omit)
	switch waits := len(e.putOff) > 0; {
	case edited.Omitted:
		return
	case edited.PutOff:
		e.putOff = append(append(e.putOff[:0], edited.Head...), edited.Tail...)
		return
	case waits && edited.Closes:
		e.putOff = e.putOff[:0]
		return
	case waits && edited.Releases:
		w.write(0, len(e.putOff), e.putOff)
		e.putOff = e.putOff[:0]
	}
	if edited.Head != nil {
		e.buf = edited.Head
	}
	w.write(part.LSN, part.Size-len(part.Data)+len(edited.Head)+len(edited.Tail), edited.Head)
	w.out = append(w.out, edited.Tail...)
}
