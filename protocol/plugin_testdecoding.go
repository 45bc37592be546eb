package protocol

import "bytes"

// testDecoding is the Dialect of test_decoding, whose feed has these messages:
//
//	BEGIN 745
//	table public.t: INSERT: ...
//	message: transactional: 1 prefix: ...
//	COMMIT 745 (at 2026-01-31 14:05:40.017+00)
//	message: transactional: 0 prefix: ...
type testDecoding struct{}

const textBegin, textCommit = "BEGIN", "COMMIT"

func hasPrefix(data []byte, prefix string) bool {
	return len(data) >= len(prefix) && string(data[:len(prefix)]) == prefix
}

// cutCommit splits what follows the word COMMIT. Each part begins with its space, and at is empty if there is none.
func cutCommit(message []byte) (xid, at []byte) {
	rest := message[len(textCommit):]
	if i := bytes.Index(rest, []byte(" (at ")); i > 0 {
		return rest[:i], rest[i:]
	}
	return rest, nil
}

func (testDecoding) Describe(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error) {
	var f frame
	switch {
	case hasPrefix(message, "table "), hasPrefix(message, "message: transactional: 1 "):
		f.role = roleChange
	case hasPrefix(message, "message: transactional: 0 "):
		f.role = roleMessage
	case hasPrefix(message, textBegin+" "):
		f = frame{role: roleBegin, xid: parseXID(message[len(textBegin)+1:])}
	case hasPrefix(message, textCommit+" "):
		if xid, at := cutCommit(message); bytes.HasSuffix(at, []byte(")")) {
			f = frame{role: roleCommit, xid: parseXID(xid[1:]), committed: parseCommitTime(at[len(" (at ") : len(at)-1])}
		}
	}
	return f.describe(TestDecoding, header, lsn)
}

func (testDecoding) Edit(buf, message []byte, omit Omissions) Edited {
	switch {
	case hasPrefix(message, textBegin):
		if omit.XID {
			message = message[:len(textBegin)]
		}
		return Edited{PutOff: omit.Empty, Tail: message}
	case hasPrefix(message, textCommit):
		xid, at := cutCommit(message)
		head := message[:len(textCommit)+len(xid)]
		if omit.XID {
			head = message[:len(textCommit)]
		}
		if omit.Time {
			at = nil
		}
		return Edited{Closes: true, Head: append(buf[:0], head...), Tail: at}
	}
	return Edited{Releases: !omit.RowsOnly || hasPrefix(message, "table "), Tail: message}
}
