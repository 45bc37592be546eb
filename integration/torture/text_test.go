//go:build torture

package torture

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash"
	"hash/fnv"

	"github.com/walrelay/walrelay/protocol"
)

// textAssembler is the folder of test_decoding's messages. Those tell only where a transaction ends, so the last byte
// of its commit record stands for its position.
type textAssembler struct {
	open bool
	sum  hash.Hash64
}

func newTextAssembler() folder { return &textAssembler{sum: fnv.New64a()} }

func (a *textAssembler) inTransaction() bool { return a.open }

func (a *textAssembler) add(lsn protocol.LSN, data []byte) (*transaction, error) {
	begins := bytes.HasPrefix(data, []byte("BEGIN"))
	if a.open == begins {
		return nil, fmt.Errorf("a message %.20q out of order at %s", data, lsn)
	}
	if begins {
		a.sum.Reset()
		lsn = 0 // The SQL functions give a BEGIN an LSN, and a stream need not.
	}
	a.sum.Write(binary.BigEndian.AppendUint64(nil, uint64(lsn)))
	a.sum.Write(data)
	a.open = !bytes.HasPrefix(data, []byte("COMMIT"))
	if a.open {
		return nil, nil
	}
	return &transaction{commit: lsn - 1, end: lsn, digest: a.sum.Sum64()}, nil
}
