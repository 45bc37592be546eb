package ingest

import (
	"bytes"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

// link is both sides of a reporter: the claims on a stream that is durable up to 1000, and the connection.
type link struct {
	slots, guard, mirror notify.Broadcast
	flushed              atomic.Uint64
	sent                 chan protocol.StandbyStatus
}

func newLink() *link {
	l := &link{sent: make(chan protocol.StandbyStatus, 100)}
	l.flushed.Store(100)
	return l
}

func (l *link) Read() (summary feedback.Summary, changes Changes) {
	changes = Changes{Slots: l.slots.Next(), Guard: l.guard.Next(), Mirror: l.mirror.Next()}
	summary.Add(feedback.Claim{Flushed: protocol.LSN(l.flushed.Load())}, nil)
	return summary, changes
}

func (l *link) Status(summary feedback.Summary, answering bool) protocol.StandbyStatus {
	return summary.Status(feedback.AckDownstream, 1000, answering)
}

func (l *link) Write(parts ...[]byte) error {
	const header = 5 // A CopyData message has its type and its length before its body.
	status, err := protocol.ParseStandbyStatus(bytes.Join(parts, nil)[header:])
	l.sent <- status
	return err
}

// take returns the flush positions that were sent since the last call. A question mark is a request for a reply.
func (l *link) take() string {
	var texts []string
	for len(l.sent) > 0 {
		status := <-l.sent
		texts = append(texts, fmt.Sprint(uint64(status.Flush), map[bool]string{true: "?"}[status.ReplyRequested]))
	}
	return strings.Join(texts, " ")
}

func TestReporterPassesOnEachChangeAndPingsWhenIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLink()
		go NewReporter(l, l, time.Minute).Run(t.Context())
		synctest.Wait()
		st.Equal(t, "at the start", l.take(), "100?")

		for name, changed := range map[string]*notify.Broadcast{"slots": &l.slots, "guard": &l.guard, "mirror": &l.mirror} {
			flushed := l.flushed.Add(100)
			changed.Fire()
			synctest.Wait()
			st.Equal(t, "after news from the "+name, l.take(), fmt.Sprint(flushed))
		}
		l.slots.Fire()
		synctest.Wait()
		st.Equal(t, "after news that changes nothing", l.take(), "")

		<-time.After(150 * time.Second)
		st.Equal(t, "in two and a half intervals", l.take(), "400? 400?")
	})
}

func TestRepliesAnswerPingsInOrder(t *testing.T) {
	l := newLink()
	r := NewReporter(l, l, time.Minute)
	r.answered() // A keepalive that nobody asked for must not count for a later ping.
	first, second := r.Ping(), r.Ping()
	replied := func() []bool { return []bool{notify.Fired(first), notify.Fired(second)} }

	st.Equal(t, "before any reply", replied(), []bool{false, false})
	r.answered()
	st.Equal(t, "after one reply", replied(), []bool{true, false})
	r.answered()
	st.Equal(t, "after two replies", replied(), []bool{true, true})
}

// A server that is shutting down waits for a flush position that is behind, so no report may follow the answer.
func TestAnAnswerWithoutItsFlushPositionIsNotCorrected(t *testing.T) {
	l := newLink()
	r := NewReporter(l, l, time.Minute)

	r.answer()
	r.Acknowledge()

	st.Equal(t, "sent", l.take(), "0")
}
