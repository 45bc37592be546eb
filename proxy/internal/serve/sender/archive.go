package sender

import (
	"context"

	"github.com/walrelay/walrelay/spool/archive"
)

// storeWaiter returns how a stream waits for the archive's store in the middle of a read. It gives up its turn
// meanwhile, so that a store which is slow or down holds up no other stream. speakUp keeps its consumer connected.
func (l *link) storeWaiter(ctx context.Context, speakUp func() error) archive.Waiter {
	return func(ready <-chan struct{}) error {
		l.loan.Park(0) // The read is using the stream's buffers, so none can be released.
		defer l.loan.Resume()
		for {
			if err := speakUp(); err != nil {
				return err
			}
			select {
			case <-ready:
				return nil
			case <-l.wake:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	}
}

// speakUp sends what the stream has read so far, and the keepalives that are owed.
func (st *logicalStream) speakUp() error {
	if err := st.write(); err != nil || st.inMessage() {
		return err
	}
	return st.sendKeepalives(st.sent())
}
