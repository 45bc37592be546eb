package sender

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

func TestAStreamedDefinitionWaitsForAChangeThatIsSent(t *testing.T) {
	const table = 7
	streamed := func(kind protocol.OutputKind, xid protocol.XID) []byte {
		return protocol.WithStreamedXID(binary.BigEndian.AppendUint32([]byte{byte(kind)}, table), xid)
	}
	got, want, tables := newItemWriter(), newItemWriter(), streamedTables{}
	block := func(messages ...[]byte) {
		w := blockWriter{items: &got, tables: tables}
		for _, data := range messages {
			if err := w.add(feedlog.Entry{Size: len(data), Data: data}); err != nil {
				t.Fatal(err)
			}
		}
	}

	grants := protocol.Grants{protocol.OutDelete.Action()}.Message(table)
	block(streamed(protocol.OutRelation, 100), grants, streamed(protocol.OutInsert, 100))
	if len(got.out) > 0 {
		t.Fatalf("a consumer that gets no inserts was sent %q", got.out)
	}

	block(streamed(protocol.OutDelete, 101), streamed(protocol.OutDelete, 101))
	for _, kind := range []protocol.OutputKind{protocol.OutRelation, protocol.OutDelete, protocol.OutDelete} {
		data := streamed(kind, 101)
		want.write(0, len(data), data)
	}
	if !bytes.Equal(got.out, want.out) {
		t.Errorf("got %q, want %q", got.out, want.out)
	}
}
