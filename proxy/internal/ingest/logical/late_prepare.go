package logical

import (
	"context"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
)

// PostgreSQL decodes a prepared transaction with the catalog as it was at the PREPARE, however much later that happens.
// What the walsender then learns of the publications stays in its caches. If those have changed in between, it goes on
// with their old definitions, and leaves rows out in silence. A direct slot would not have decoded the transaction
// again, so a feed gives such a connection up.

// errSpoiled ends such a connection. The next one begins at once.
var errSpoiled = fmt.Errorf("%w after a late PREPARE", errPaused)

// mayHaveRepublished reports whether the feed's publications may have changed since a position.
func (s *source) mayHaveRepublished(ctx context.Context, since protocol.LSN) bool {
	if err := s.dialAndSurvey(ctx); err != nil {
		s.log.Debug("could not survey the upstream for a feed", zap.Error(err))
		return true
	}
	record := s.feed.Record()
	changed := func(name string) bool { return record.Census.Since(name) > since }
	return slices.ContainsFunc(record.Key.Publications, changed)
}

// spoiledBy reports whether a connection must be given up after a late PREPARE, whose item lies at a position. The
// next connections then do not decode that item.
func (s *source) spoiledBy(ctx context.Context, prepared, item protocol.LSN) bool {
	if prepared == 0 || !s.mayHaveRepublished(ctx, prepared) {
		return false
	}
	s.log.Info("the feed reconnects after a prepared transaction that may be older than its publications",
		zap.Stringer("prepared_at", prepared))
	s.spoilsAt = item
	return true
}

// checkEarlyStage is for a streamed transaction that began at first, before the connection did. PostgreSQL does not
// tell whether that has been prepared already.
func (s *source) checkEarlyStage(ctx context.Context, first protocol.LSN) error {
	if s.mayHaveRepublished(ctx, first) {
		return fmt.Errorf("%w: it may have been prepared before a change of the publications", errCannotStage)
	}
	return nil
}
