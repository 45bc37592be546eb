package protocol

import "bytes"

// jsonField is a member of a JSON object as wal2json writes it, with the white space and the comma that come with it.
type jsonField struct{ whole, value []byte }

// maxFieldLen is more than any of the fields that describe a transaction takes.
const maxFieldLen = 96

// cutField cuts the field with the given name off the beginning of text. Its value must have no comma or brace. In
// format 1 a field ends with its comma and any new line, and in format 2 it begins with its comma.
func cutField(text []byte, name string) (field jsonField, rest []byte, found bool) {
	near := text[:min(len(text), maxFieldLen)]
	value := bytes.TrimLeft(near, ",\t")
	if !hasPrefix(value, name) {
		return jsonField{}, text, false
	}
	start := len(near) - len(bytes.TrimLeft(value[len(name):], " "))
	length := bytes.IndexAny(near[start:], ",}")
	if length < 0 {
		return jsonField{}, text, false
	}
	end := start + length
	if text[0] != ',' {
		end++
		if hasPrefix(text[end:], "\n") {
			end++
		}
	}
	return jsonField{whole: text[:end], value: text[start : start+length]}, text[end:], true
}

// appendUnless appends the field unless it is omitted.
func (f jsonField) appendUnless(dst []byte, omitted bool) []byte {
	if omitted {
		return dst
	}
	return append(dst, f.whole...)
}

// jsonHead is the beginning of a message of wal2json, split into the fields that describe its transaction.
type jsonHead struct {
	opening        []byte
	xid, end, time jsonField
	rest           []byte
}

// cutHead splits a message whose opening has that length. withEnd says that it must have the field nextlsn.
func cutHead(message []byte, opening int, withEnd bool) (h jsonHead, found bool) {
	h.opening = message[:opening]
	h.xid, h.rest, found = cutField(message[opening:], `"xid":`)
	if found && withEnd {
		h.end, h.rest, found = cutField(h.rest, `"nextlsn":`)
	}
	if found {
		h.time, h.rest, found = cutField(h.rest, `"timestamp":`)
	}
	return h, found
}

func (h jsonHead) frame(r role) frame {
	return frame{role: r, xid: parseXID(h.xid.value), committed: parseCommitTime(h.time.value)}
}

func (h jsonHead) edit(buf []byte, omit Omissions) Edited {
	head := h.xid.appendUnless(append(buf[:0], h.opening...), omit.XID)
	return Edited{Head: h.time.appendUnless(h.end.appendUnless(head, omit.EndLSN), omit.Time), Tail: h.rest}
}

// wal2jsonLines is the Dialect of wal2json's format 2, whose feed has a message for each begin, change and commit:
//
//	{"action":"B","xid":745,"timestamp":"2026-01-31 14:05:40.017+00"}
//
// A logical message outside a transaction has null for the two values.
type wal2jsonLines struct{}

const actionPrefix = `{"action":"`

func cutAction(message []byte) (action byte, h jsonHead, found bool) {
	const opening = len(actionPrefix) + len(`B"`)
	if !hasPrefix(message, actionPrefix) || len(message) <= opening || message[opening] != ',' {
		return 0, jsonHead{}, false
	}
	h, found = cutHead(message, opening, false)
	return message[len(actionPrefix)], h, found
}

func (wal2jsonLines) Describe(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error) {
	var f frame
	switch action, h, found := cutAction(message); {
	case !found:
	case action == 'B':
		f = h.frame(roleBegin)
	case action == 'C':
		f = frame{role: roleCommit, xid: parseXID(h.xid.value)}
	case action == 'M' && string(h.xid.value) == "null":
		f.role = roleMessage
	default:
		f.role = roleChange
	}
	return f.describe(Wal2json, header, lsn)
}

func (wal2jsonLines) Edit(buf, message []byte, omit Omissions) Edited {
	action, h, found := cutAction(message)
	switch {
	case !found:
		return Edited{Tail: message}
	case omit.Frames && (action == 'B' || action == 'C'):
		return Edited{Omitted: true}
	}
	return h.edit(buf, omit)
}

// wal2jsonDocuments is the Dialect of wal2json's format 1, whose feed has a document for each transaction:
//
//	{"xid":745,"nextlsn":"0/2C81D70","timestamp":"2026-01-31 14:05:40.017+00","change":[{...},{...}]}
//
// That is one message, which the plugin begins at the transaction's begin. So its LSN says nothing of the commit, and
// only nextlsn does. With chunks a message ends after the opening bracket, and after each change. A logical message
// outside a transaction is a document that has only the field change.
type wal2jsonDocuments struct{ chunks bool }

// cutDocument splits the beginning of a transaction's document.
func cutDocument(message []byte) (h jsonHead, found bool) {
	switch {
	case hasPrefix(message, "{\n"):
		return cutHead(message, len("{\n"), true)
	case hasPrefix(message, "{"):
		return cutHead(message, len("{"), true)
	}
	return jsonHead{}, false
}

// spelled reports whether text begins with want, apart from the white space of pretty-print.
func spelled(text []byte, want string) bool {
	for i := range len(want) {
		text = bytes.TrimLeft(text, " \t\n")
		if len(text) == 0 || text[0] != want[i] {
			return false
		}
		text = text[1:]
	}
	return true
}

func (d wal2jsonDocuments) Describe(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error) {
	var f frame
	switch h, found := cutDocument(message); {
	case found && !d.chunks:
		return describeDocument(header, h)
	case found:
		f = h.frame(roleBegin)
	case spelled(message, `{"change":[`):
		f.role = roleMessage
	case spelled(message, `{"kind":`), spelled(message, `,{"kind":`):
		f.role = roleChange
	case spelled(message, "]}"):
		f.role = roleCommit
	}
	return f.describe(Wal2json, header, lsn)
}

// describeDocument describes a transaction that is one message.
func describeDocument(header ItemHeader, h jsonHead) (ItemHeader, error) {
	header, err := h.frame(roleBegin).describe(Wal2json, header, 0)
	end, endErr := ParseLSN(string(bytes.Trim(h.end.value, `"`)))
	_, changes, _ := cutField(h.rest, `"origin":`)
	if err != nil || endErr != nil || !spelled(changes, `"change":[`) {
		return ItemHeader{}, malformed(Wal2json.String())
	}
	header.Empty = spelled(changes, `"change":[]}`)
	return frame{role: roleCommit}.describe(Wal2json, header, end)
}

func (wal2jsonDocuments) Edit(buf, message []byte, omit Omissions) Edited {
	if h, found := cutDocument(message); found {
		return h.edit(buf, omit)
	}
	return Edited{Tail: message}
}
