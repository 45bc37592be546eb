package feeds

import (
	"context"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Mend cuts a feed back to its damage and has it stream from there, if its upstream slot has not passed all of that.
func (s *Set) Mend(ctx context.Context, d spool.Damage) error {
	return s.Claims.WhileMoving(ctx, func() error {
		f := s.Get(d.Feed)
		if f == nil || f.Record().Phase != spool.FeedReceiving {
			return errors.New("the feed has no upstream slot")
		}
		if _, err := f.resendsFrom(ctx, d); err != nil {
			return err
		}
		f.stop()
		defer f.start()
		// The stream may have acknowledged more before it ended.
		resume, err := f.resendsFrom(ctx, d)
		if err != nil {
			return err
		}
		defer f.endHistory() // Its readers would look for blocks that are cut differently now.
		return f.Log().CutDamage(d, resume)
	})
}

// resendsFrom returns the first position of the damage that the upstream can send again.
func (f *Feed) resendsFrom(ctx context.Context, d spool.Damage) (protocol.LSN, error) {
	from := max(d.From, f.Status().Acknowledged)
	if from < d.To {
		conn, err := f.set.ControlDialer(f.Key()).Dial(ctx, upstream.ForControl)
		if err != nil {
			return 0, err
		}
		defer conn.Close()
		_, slot, err := f.Verify(conn)
		if err != nil {
			return 0, err
		}
		if from = max(from, slot.Confirmed); !slot.Usable {
			return 0, errors.New("the feed's upstream slot is invalidated")
		}
	}
	if from >= d.To {
		return 0, fmt.Errorf("the upstream has let these changes go; a subscriber whose slot is before %s must copy its tables again", d.To)
	}
	// A slot that is further back might still read some of the damaged table, and so might a dropped one once it is restored.
	if from > d.From && f.set.Claims.FeedNeeded(f.ID) < from {
		return 0, fmt.Errorf("the upstream has let the changes before %s go; a subscriber whose slot is before that must copy its tables again, "+
			"and the rest is fetched once every such slot is dropped with --purge, those that can be restored too", from)
	}
	return from, nil
}
