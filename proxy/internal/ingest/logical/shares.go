package logical

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// This file has what a feed that serves several keys does between two streams.

// newestWatched is the last version of PostgreSQL that is known to tell of publications as feedback.Watch expects.
const newestWatched = 19

// sameRunAge is for how long a server that has not restarted is taken to have the history that it has shown.
const sameRunAge = 10 * time.Second

// Unfit says why a server's feeds cannot serve several keys, if they cannot.
func (s *Streams) Unfit(conn *upstream.Conn) feedback.Apart { return s.options.unfit(conn) }

func (o Options) unfit(conn *upstream.Conn) feedback.Apart {
	switch {
	case !o.Config.Share:
		return feedback.Disabled
	case conn.Relay():
		return feedback.ApartNoEvidence.Because("the upstream is a relay, which shares its own feeds")
	case conn.Standby():
		return feedback.ApartNoEvidence.Because("the upstream is a standby")
	case conn.MajorVersion() > newestWatched:
		return feedback.ApartNoEvidence.Because("this release does not know how PostgreSQL %d changes publications",
			conn.MajorVersion())
	}
	return feedback.Apart{}
}

// prepareShares is the part of a server's check that is for a shared feed.
func (s *source) prepareShares(conn *upstream.Conn, checked *server) error {
	sharing := s.feed.Record().Sharing
	if sharing == nil {
		return nil
	}
	// A fork, a repair or a mirror's promotion may have taken the log's last part.
	if _, end := s.feed.Range(); sharing.Past(end) {
		s.log.Info("a feed has gone back to before its keys last changed, and keeps just one", zap.Stringer("lsn", end))
		if err := s.feed.EditShares(func(sharing *catalog.Sharing) { sharing.CutBack(end) }); err != nil {
			return err
		}
	}
	sample, _, err := conn.SampleSlot(s.feed.Slot)
	checked.restart, checked.unfit = sample.Restart, s.unfit(conn)
	return err
}

// endShares ends the shares that a stream's error has put in doubt, at the log's end, and then has the next stream
// begin at once. It returns any other error as it is. The log must have no writer.
func (s *source) endShares(cause error) error {
	doubt, is := errors.AsType[*doubtError](cause)
	if !is {
		return cause
	}
	s.feed.Update(func(status *feeds.Status) { status.Regrouped = time.Now() })
	_, end := s.feed.Range()
	err := s.feed.EditShares(func(sharing *catalog.Sharing) { sharing.End(doubt.doubts, end) })
	if err != nil {
		return err
	}
	for id, why := range doubt.doubts {
		if share := s.feed.Share(id).Entry(); !share.Open() {
			s.log.Info("a share of a feed has ended", zap.Strings("publications", share.Key.Publications),
				zap.Stringer("lsn", end), zap.String("cause", why.Cause))
		}
	}
	return errPaused
}

// failsDecoding reports whether an error of a stream comes from what it decodes, and not from its slot or its server.
func failsDecoding(err error) bool {
	code := protocol.CodeOf(err)
	return err != nil && !code.Transient() && code != protocol.ObjectNotInPrerequisiteState
}

// explain returns the doubts that there are about the shares if a stream has failed at decoding, as it does for a
// dropped publication. Otherwise it returns the cause.
func (s *source) explain(ctx context.Context, checked server, sifter *sifter, cause error) error {
	if sifter == nil || !failsDecoding(cause) {
		return cause
	}
	sifter.waiting = func() error { return nil }
	if sifter.evidence == nil {
		err := sifter.relook(0)
		return cmp.Or(err, cause)
	}
	conn, flushed, err := s.dialChecked(ctx, checked)
	if err == nil {
		conn.Close()
		err = sifter.clear(flushed)
	}
	return cmp.Or(err, cause)
}

// blame turns a failure at decoding into doubts, so that one key's does not stop the others.
func (f *sifter) blame(cause error) error {
	if f == nil || !failsDecoding(cause) {
		return cause
	}
	return &doubtError{doubts: f.watch.Blame(protocol.Describe(cause).Message)}
}

// compareEarlierKeys compares those parts of an overlap for which the feed asked the upstream for other keys than it
// does now, each on a stream of its own. It returns the rest.
func (s *source) compareEarlierKeys(
	ctx context.Context, checked server, overlap feedback.Overlap,
) (feedback.Overlap, error) {
	record := s.feed.Record()
	shown := s.feed.Proof.ShownBy(checked.run, time.Now().Add(-sameRunAge))
	for {
		selection, until := record.SelectionAt(overlap.From)
		if until > overlap.End {
			return overlap, nil
		}
		var part feedback.Overlap
		part, overlap = overlap.Split(until)
		if shown {
			continue
		}
		if err := s.compareAlone(ctx, checked, part, selection); err != nil {
			return overlap, err
		}
		if err := s.awaitIdleSlot(ctx); err != nil {
			return overlap, err
		}
	}
}
