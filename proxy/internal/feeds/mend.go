package feeds

import (
	"context"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Mend cuts a feed back to its damage and has it stream from there, if its upstream slot has not passed that.
func (s *Set) Mend(ctx context.Context, d spool.Damage) error {
	return s.Claims.WhileMoving(ctx, func() error {
		f := s.Get(d.Feed)
		if f == nil || f.Record().Phase != spool.FeedReceiving {
			return errors.New("the feed has no upstream slot")
		}
		if err := f.checkResend(ctx, d); err != nil {
			return err
		}
		f.stop()
		defer f.start()
		// The stream may have acknowledged more before it ended.
		if err := f.checkResend(ctx, d); err != nil {
			return err
		}
		defer f.endHistory() // Its readers would look for blocks that are cut differently now.
		return f.Log().CutDamage(d)
	})
}

func (f *Feed) checkResend(ctx context.Context, d spool.Damage) error {
	confirmed := f.Status().Acknowledged
	if confirmed <= d.From {
		conn, err := f.set.ControlDialer(f.Key).Dial(ctx, upstream.ForControl)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, slot, err := f.Verify(conn)
		if err != nil {
			return err
		}
		if confirmed = slot.Confirmed; !slot.Usable {
			return errors.New("the feed's upstream slot is invalidated")
		}
	}
	if confirmed > d.From {
		return fmt.Errorf("the upstream has let these changes go; a subscriber whose slot is before %s must copy its tables again", d.To)
	}
	return nil
}
