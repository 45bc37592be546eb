package logical

import (
	"errors"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

func TestOnlySoManyTransactionsAreStaged(t *testing.T) {
	s := &stager{log: queuetest.NewFeed(t).Log, open: map[protocol.XID]*staged{}}
	defer s.close()
	send := func(m protocol.StreamControl) error {
		return s.take(protocol.XLogData{Start: queuetest.Start, Data: m.Append(nil, protocol.StreamingOn)}, nil)
	}
	start := func(xid protocol.XID) error {
		return send(protocol.StreamControl{Kind: protocol.OutStreamStart, XID: xid, First: true})
	}
	for xid := range protocol.XID(maxStages) {
		st.Must(t, start(100+xid))
		st.Must(t, send(protocol.StreamControl{Kind: protocol.OutStreamStop}))
	}

	st.Equal(t, "one more has the feed read whole ones", errors.Is(start(7), errCannotStage), true)

	st.Must(t, send(protocol.StreamControl{Kind: protocol.OutStreamAbort, XID: 100, SubXID: 100}))
	st.Must(t, start(7))
}
