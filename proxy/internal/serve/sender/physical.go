package sender

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/wal"
)

// aheadInterval is how often a stream that starts past the spool's end checks that
// the spool can still get there.
const aheadInterval = 250 * time.Millisecond

// lastReportWait is how long a consumer has to report its position before its stream ends at a dead end.
const lastReportWait = 250 * time.Millisecond

// maxCopied is the most WAL that is cheaper to copy behind its header than to write as a second buffer.
const maxCopied = 4 << 10

var readBuffers = sync.Pool{New: func() any { return new([protocol.MaxWALPayload]byte) }}

// physicalStream is the writing side of one physical START_REPLICATION.
type physicalStream struct {
	*Sender
	*link
	timeline protocol.Timeline
	// pos is the next byte to send.
	pos      protocol.LSN
	header   []byte
	backfill *backfill
	// ahead may be used only during a turn.
	ahead readAhead
	// awaitStore is what a read calls while the archive's store has yet to answer.
	awaitStore archive.Waiter
}

// Resolve fills in the command's timeline, and checks that the start is on it.
func (s *Sender) Resolve(command protocol.StartPhysical) (protocol.StartPhysical, error) {
	view := s.wal.View()
	if command.Timeline == 0 {
		command.Timeline = view.Timeline()
	}
	_, next, found := view.History().Find(command.Timeline)
	switch {
	case !found:
		return command, notInHistory(command.Timeline)
	case command.Start > next.Begin:
		return command, protocol.Errorf(protocol.InternalError,
			"requested starting point %s on timeline %d is not in this server's history", command.Start, command.Timeline).
			WithDetail("This server's history forked from timeline %d at %s.", command.Timeline, next.Begin)
	}
	return command, nil
}

func notInHistory(timeline protocol.TimelineID) error {
	return protocol.Errorf(protocol.InternalError, "requested timeline %d is not in this server's history", timeline)
}

// Stream runs a resolved START_REPLICATION until either side ends it, and returns
// the messages that complete the command. If ctx ends it returns the cause.
func (s *Sender) Stream(
	ctx context.Context, consumer Consumer, command protocol.StartPhysical,
) (reply []byte, err error) {
	timeline, next, found := s.wal.View().History().Find(command.Timeline)
	if !found {
		return nil, notInHistory(command.Timeline)
	}
	if command.Start != next.Begin {
		st := &physicalStream{Sender: s, link: newLink(consumer), timeline: timeline, pos: command.Start}
		if consumer.Awaited != nil {
			st.mayRest = func() bool { return s.pool.Streams() > restAbove && !consumer.Awaited() }
		}
		if err := st.run(ctx, st.sendTimeline); err != nil {
			return nil, err
		}
		_, next, _ = s.wal.View().History().Find(command.Timeline)
	}
	if next.ID != 0 {
		reply = protocol.AppendRow(reply,
			protocol.NewField("next_tli", protocol.Int8, strconv.FormatUint(uint64(next.ID), 10)),
			protocol.NewField("next_tli_startpos", protocol.Text, next.Begin.Text(consumer.Major)))
	}
	return protocol.AppendComplete(protocol.AppendComplete(reply, "START_STREAMING"), "START_REPLICATION"), nil
}

// sendTimeline sends WAL from the stream's position on. It returns nil at the end of the timeline.
func (st *physicalStream) sendTimeline(ctx context.Context) error {
	defer st.endBackfill()
	st.loan = st.pool.Join(st.ahead.drop)
	defer st.loan.Close()
	st.awaitStore = st.storeWaiter(ctx, func() error { return st.sendKeepalives(st.pos) })
	if err := st.checkStart(ctx); err != nil {
		return err
	}
	for ctx.Err() == nil {
		// The status comes first, so that the view has all that was spooled before a dead end.
		status := st.upstream()
		view := st.wal.View()
		timeline, next, _ := view.History().Find(st.timeline.ID)
		if status.DeadEnd != nil && st.pos == view.End() && st.pos < next.Begin {
			return drained(ctx, view, status.DeadEnd)
		}
		if err := st.sendKeepalives(st.pos); err != nil {
			return err
		}
		var err error
		switch {
		case timeline != st.timeline:
			return notInHistory(st.timeline.ID)
			// A consumer past the timeline's end can still follow, if all that it got beyond the end is part of a record.
		case st.pos >= next.Begin:
			return nil
		case st.pos < view.Start() && !view.Has(st.pos):
			remnant, _ := view.Remnants().Next(st.pos)
			err = st.sendFromUpstream(ctx, view, min(cmp.Or(remnant.From, view.Start()), next.Begin))
		case st.pos < view.End():
			st.endBackfill()
			err = st.sendFromSpool(view, next.Begin)
		default:
			err = st.wait(ctx, view, status.AtDeadEnd)
		}
		if err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// drained returns the error for a stream that has sent all the WAL that the relay will ever have. The SQLSTATE is
// PostgreSQL's for removed WAL, so a downstream relay halts too, and its feeds can still drain this relay's feeds. No
// keepalive may precede the error, since that relay would take it for a sign of life.
func drained(ctx context.Context, view *wal.View, cause *protocol.Error) error {
	notify.Pause(ctx, lastReportWait, nil)
	return protocol.Errorf(protocol.UndefinedFile, "the relay cannot get the WAL after %s: %s", view.End(), cause.Message).
		WithDetail("%s", cause.Detail).WithHint("%s", cause.Hint)
}

// checkStart refuses a start that PostgreSQL would. The spool may trail the upstream,
// so a start past its end is waited for if the upstream has come that far.
func (st *physicalStream) checkStart(ctx context.Context) error {
	view := st.wal.View()
	if st.pos < view.SegmentSize().Floor(st.timeline.Begin) {
		return st.removed(view)
	}
	if st.pos <= max(view.End(), st.upstream().UpstreamEnd) || st.upstreamReaches(ctx) {
		return nil
	}
	if err := st.halted(view); err != nil {
		return err
	}
	return protocol.Errorf(protocol.InternalError,
		"requested starting point %s is ahead of the WAL flush position of this server %s", st.pos, view.End())
}

// upstreamReaches reports whether the upstream has WAL up to the stream's start.
func (st *physicalStream) upstreamReaches(ctx context.Context) bool {
	conn, err := st.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return false
	}
	defer conn.Close()
	// Unlike IDENTIFY_SYSTEM, this makes a relay ask its own upstream.
	probe, err := conn.Start("", st.pos, st.timeline.ID)
	return err == nil && probe.RoundTrip() == nil
}

// halted returns an error if the relay has stopped receiving, so that the spool will not reach the stream's start.
func (st *physicalStream) halted(view *wal.View) error {
	status := st.upstream()
	if status.State != feedback.StreamHalted && status.State != feedback.StreamPaused {
		return nil
	}
	return protocol.Errorf(status.Problem.Code,
		"requested starting point %s is past the end of the relay's WAL at %s", st.pos, view.End()).
		WithDetail("The relay has stopped receiving: %s.", status.Problem.Message).WithHint("%s", status.Problem.Hint)
}

func (st *physicalStream) removed(view *wal.View) *protocol.Error {
	return protocol.Errorf(protocol.UndefinedFile, "requested WAL segment %s has already been removed",
		view.SegmentSize().FileName(st.timeline.ID, st.pos))
}

func (st *physicalStream) wait(ctx context.Context, view *wal.View, atDeadEnd <-chan struct{}) error {
	var recheck <-chan time.Time
	if st.pos > view.End() {
		if err := st.halted(view); err != nil {
			return err
		}
		recheck = time.After(aheadInterval)
	}
	select {
	case <-view.Changed():
	case <-st.wake:
	case <-recheck:
	case <-atDeadEnd:
	case <-ctx.Done():
	}
	return nil
}

func (st *physicalStream) sendFromSpool(view *wal.View, limit protocol.LSN) error {
	if size := st.writeSize(); size < protocol.MaxWALPayload {
		return st.sendSmall(view, limit, size)
	}
	data := view.Recent(st.pos)
	if data == nil {
		defer yield()
		st.loan.Resume()
		st.ahead.drop()
		buf := readBuffers.Get().(*[protocol.MaxWALPayload]byte)
		defer readBuffers.Put(buf)
		var err error
		data, err = view.ReadWaiting(st.pos, buf[:], st.awaitStore)
		st.loan.Park(0)
		if err != nil {
			return st.unlessTrimmed(err)
		}
	}
	return st.send(data[:min(uint64(len(data)), limit.Since(st.pos))], min(view.End(), limit))
}

// sendSmall sends a message of at most size bytes. Among many streams, one whose consumer does not read may keep only
// that much. The rest of what it has read is parked.
func (st *physicalStream) sendSmall(view *wal.View, limit protocol.LSN, size int) (err error) {
	st.loan.Resume()
	data := view.Recent(st.pos)
	if data == nil {
		data, err = st.ahead.from(view, st.pos, st.awaitStore)
		if len(data) <= size { // The next message takes another read.
			defer yield()
		}
	} else {
		st.ahead.drop()
	}
	limit = min(view.End(), limit) // A fork can move the end to before that of the WAL which was read ahead.
	data = data[:min(uint64(len(data)), limit.Since(st.pos))]
	if len(data) > size {
		data = data[:size-int(st.pos%protocol.LSN(size))] // The cut lies between two pages, and the rest follows.
	}
	if cap(st.header) > 2*size {
		st.header = nil
	}
	end := st.encode(data, limit)
	st.header = append(st.header, data...)
	st.loan.Park(cap(st.ahead.data))
	if err != nil {
		return st.unlessTrimmed(err)
	}
	return st.write(end, nil)
}

// unlessTrimmed returns the error of a read, unless the stream's position was trimmed meanwhile.
func (st *physicalStream) unlessTrimmed(err error) error {
	if errors.Is(err, damage.ErrMissing) && !st.wal.View().Has(st.pos) {
		return nil
	}
	return err
}

// readAhead is WAL that a stream has read from the spool, and sends in several messages.
type readAhead struct {
	start protocol.LSN
	data  []byte
}

// from returns WAL from pos on, which it reads unless it has it.
func (a *readAhead) from(view *wal.View, pos protocol.LSN, wait archive.Waiter) (_ []byte, err error) {
	if pos < a.start || pos.Since(a.start) >= uint64(len(a.data)) {
		a.start = pos
		buf := slices.Grow(a.data[:0], protocol.MaxWALPayload)[:protocol.MaxWALPayload]
		a.data, err = view.ReadWaiting(pos, buf, wait)
	}
	return a.data[pos.Since(a.start):], err
}

func (a *readAhead) drop() { a.data = nil }

func (st *physicalStream) send(data []byte, serverEnd protocol.LSN) error {
	end := st.encode(data, serverEnd)
	if len(data) <= maxCopied {
		st.header, data = append(st.header, data...), nil
	}
	return st.write(end, data)
}

// encode puts the header for data into the stream's buffer, and returns where data ends.
func (st *physicalStream) encode(data []byte, serverEnd protocol.LSN) (end protocol.LSN) {
	m := protocol.XLogData{Start: st.pos, ServerEnd: serverEnd, Data: data}
	st.header = m.AppendHeader(st.header[:0], time.Now())
	return m.End()
}

// write sends the stream's buffer and the rest of its message, which ends at end.
func (st *physicalStream) write(end protocol.LSN, rest []byte) (err error) {
	if rest == nil {
		err = st.Conn.Write(st.header)
	} else {
		err = st.Conn.Write(st.header, rest)
	}
	if err != nil {
		return err
	}
	st.pos = end
	st.Progress.Sent(st.pos)
	return nil
}
