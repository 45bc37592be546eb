package logical

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// A wait for WAL that lasts briefWait lets the feed commit what it has. After arrivalPatience the WAL is fetched.
	briefWait, arrivalPatience = 2 * time.Millisecond, 500 * time.Millisecond
	// fetchSize is the most WAL that is fetched at once.
	fetchSize = 4 << 20
)

// evidence is a shared feed's way to the WAL. It takes what the relay receives anyway, and fetches from the upstream
// what the spool no longer has, or is not getting. The feed's upstream slot keeps that there.
type evidence struct {
	spool   *wal.Log
	layout  walrec.Layout
	history protocol.History
	dial    func(context.Context) (*upstream.Conn, error)
	// waiting is called before a wait that is not brief.
	waiting func() error

	// conn is set while the WAL is being fetched.
	conn         *upstream.Conn
	buf, fetched []byte
}

// layoutOf returns that of a server's WAL.
func (s *source) layoutOf(checked server) (walrec.Layout, error) {
	text, _ := s.Cluster.Setting("wal_segment_size")
	size, err := units.ParseSize(text)
	layout := walrec.Layout{
		SystemID: checked.SystemID, SegmentSize: protocol.SegmentSize(size), PageSize: usualPageSize,
		Before15: checked.major < 15,
	}
	if err != nil || !layout.SegmentSize.Valid() {
		return layout, errors.New("its wal_segment_size is not known")
	}
	return layout, nil
}

func (e *evidence) SystemID() protocol.SystemID       { return e.layout.SystemID }
func (e *evidence) History() protocol.History         { return e.history }
func (e *evidence) SegmentSize() protocol.SegmentSize { return e.layout.SegmentSize }

func (e *evidence) close() {
	if e.conn != nil {
		e.conn.Close()
	}
	e.conn, e.fetched = nil, nil
}

// read is a walrec.Source for WAL that the upstream has flushed, or is about to.
func (e *evidence) read(ctx context.Context, pos protocol.LSN) ([]byte, error) {
	var brief, patience <-chan time.Time
	for {
		arrival, view := e.spool.Arrival(), e.spool.View()
		data, coming := e.fromSpool(arrival, view, pos)
		if data != nil {
			e.close()
			return data, nil
		}
		if !coming || e.conn != nil {
			return e.fetch(ctx, pos)
		}
		if patience == nil {
			brief, patience = time.After(briefWait), time.After(arrivalPatience)
		}
		select {
		case <-arrival.Changed():
		case <-view.Changed():
		case <-brief:
			if err := e.waiting(); err != nil {
				return nil, err
			}
		case <-patience:
			return e.fetch(ctx, pos)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// fromSpool returns WAL from pos on, or else whether the spool is yet to get that.
func (e *evidence) fromSpool(arrival *wal.Arrival, view *wal.View, pos protocol.LSN) (data []byte, coming bool) {
	if !view.Started() || view.SystemID() != e.layout.SystemID {
		return nil, false
	}
	if data := arrival.Read(pos, e.history); data != nil {
		return data, true
	}
	fork := view.History().Fork(e.history)
	if pos >= min(fork, view.End()) {
		return nil, pos < fork
	}
	if e.buf == nil {
		e.buf = make([]byte, protocol.MaxWALPayload)
	}
	data, err := view.Read(pos, e.buf)
	if err != nil { // It is trimmed, or damaged. Damage is reported by itself.
		return nil, false
	}
	return data[:min(protocol.LSN(len(data)), fork-pos)], true
}

func (e *evidence) fetch(ctx context.Context, pos protocol.LSN) (_ []byte, err error) {
	if err := e.waiting(); err != nil {
		return nil, err
	}
	if e.conn == nil {
		if e.conn, err = e.dial(ctx); err != nil {
			return nil, err
		}
	}
	for {
		identity, err := e.conn.Identify()
		if err != nil {
			return nil, err
		}
		if identity.Flushed > pos {
			e.fetched, err = e.conn.FetchWAL(e.fetched, e, pos, min(identity.Flushed, pos+fetchSize))
			return e.fetched, err
		}
		if !notify.Pause(ctx, ingest.MinBackoff, nil) {
			return nil, context.Cause(ctx)
		}
	}
}
