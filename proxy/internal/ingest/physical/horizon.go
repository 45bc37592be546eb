package physical

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// horizonRetry is the pause after a failure to lower the upstream slot's xmin.
const horizonRetry = 2 * time.Second

// reportHorizon keeps the upstream slot's xmins at the consumers' oldest. It has its
// own goroutine because lowering one takes a second connection.
func (p *reporter) reportHorizon() {
	var confirmed chan error
	for {
		err := p.moveHorizon()
		if p.ctx.Err() != nil {
			return
		}
		p.noteHorizon(err)
		if confirmed != nil {
			if err == nil {
				err = p.roundTrip()
			}
			confirmed <- err
			confirmed = nil
		}
		// After a failure, wait out the pause even if the horizon moves.
		changed, retry := p.horizonChanged, (<-chan time.Time)(nil)
		if err != nil {
			changed, retry = nil, time.After(horizonRetry)
		}
		select {
		case <-changed:
		case <-retry:
		case confirmed = <-p.confirmations:
		case <-p.ctx.Done():
			return
		}
	}
}

func (p *reporter) moveHorizon() error {
	p.mu.Lock()
	want := p.receiver.Claims.Summary().Horizon()
	p.wanted = want
	p.mu.Unlock()
	plan := p.horizon.Plan(want)
	if plan.Guard == 0 {
		p.sendHorizons(plan.Messages...)
		return nil
	}
	if err := p.lowerHorizon(plan); err != nil {
		p.sendHorizons(want) // Whatever of it is no lower still takes effect.
		return fmt.Errorf("could not lower the upstream slot's xmin, which takes a second replication connection: %w", err)
	}
	return nil
}

// lowerHorizon clears and sets the slot's xmins while another connection holds them.
func (p *reporter) lowerHorizon(plan feedback.HorizonPlan) error {
	guard, err := p.receiver.Dialer.Dial(p.ctx, upstream.ForXminHolder)
	if err != nil {
		return err
	}
	defer guard.Close()
	stream, err := guard.StartAtEnd("")
	if err != nil {
		return err
	}
	if err := guard.Write(protocol.Horizon{Xmin: plan.Guard}.Append(nil, time.Now())); err != nil {
		return err
	}
	if err := stream.RoundTrip(); err != nil {
		return err
	}
	p.sendHorizons(plan.Messages...)
	return p.roundTrip()
}

// sendHorizons uses one write, so that a crash cannot come between the messages.
func (p *reporter) sendHorizons(messages ...protocol.Horizon) {
	var buf []byte
	for _, m := range messages {
		buf, p.horizon = m.Append(buf, time.Now()), p.horizon.Sent(m)
	}
	if buf != nil {
		_ = p.conn.Write(buf)
	}
}

// roundTrip returns once the upstream has processed everything sent so far.
func (p *reporter) roundTrip() error {
	select {
	case <-p.ping():
		return nil
	case <-p.ctx.Done():
		return errNotStreaming
	}
}

func (p *reporter) noteHorizon(err error) {
	warning := ""
	if err != nil {
		warning = err.Error()
	}
	p.receiver.update(func(s *Status) {
		if warning != "" && s.Warning == "" {
			p.receiver.Log.Warn("queries on standbys may be canceled", zap.Error(err))
		}
		s.Warning = warning
	})
}

func (p *reporter) confirmHorizon(ctx context.Context) error {
	result := make(chan error, 1)
	for request := p.confirmations; ; request = nil {
		select {
		case request <- result:
		case err := <-result:
			return err
		case <-p.ctx.Done():
			return errNotStreaming
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
