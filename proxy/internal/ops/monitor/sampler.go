package monitor

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// maxAge is how long a status answers requests, and statusTimeout how long they wait for one.
	maxAge        = time.Second
	statusTimeout = 5 * time.Second
	// The history gets a sample every minInterval, or after restFactor times as long as the last
	// one took. So with thousands of slots it gets coarser, and not dearer.
	minInterval, maxInterval = 5 * time.Second, time.Minute
	restFactor               = 500
)

// Both are for anybody's eyes. The cause of the first is logged.
var (
	errNoStatus = errors.New("the relay could not read its status; its log says why")
	errStuck    = errors.New("the relay did not give its status in time")
)

// snapshot is shared, and never changes.
type snapshot struct {
	admin.Status
	at     time.Time
	failed bool
}

// sampler is the only caller of status.
type sampler struct {
	status func() (admin.Status, error)
	log    *zap.Logger
	// asks carries channels with room for the answer.
	asks    chan chan<- *snapshot
	history history
}

func newSampler(status func() (admin.Status, error), log *zap.Logger) *sampler {
	return &sampler{status: status, log: log, asks: make(chan chan<- *snapshot)}
}

func (s *sampler) run(ctx context.Context) {
	for last := new(snapshot); ctx.Err() == nil; {
		began := time.Now()
		if last = s.take(last); !last.failed {
			s.history.add(last)
		}
		due := time.After(min(max(restFactor*time.Since(began), minInterval), maxInterval))
		for waiting := true; waiting; {
			select {
			case answer := <-s.asks:
				if time.Since(last.at) >= maxAge {
					last = s.take(last)
				}
				answer <- last
			case <-due:
				waiting = false
			case <-ctx.Done():
				return
			}
		}
	}
}

func (s *sampler) take(previous *snapshot) *snapshot {
	status, err := s.status()
	if err != nil && !previous.failed {
		s.log.Error("could not read the status for monitoring", zap.Error(err))
	}
	return &snapshot{Status: status, at: time.Now(), failed: err != nil}
}

// get returns a status that is at most maxAge old.
func (s *sampler) get(ctx context.Context) (*snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	answer := make(chan *snapshot, 1)
	select {
	case s.asks <- answer:
	case <-ctx.Done():
	}
	select {
	case now := <-answer:
		if now.failed {
			return nil, errNoStatus
		}
		return now, nil
	case <-ctx.Done():
		return nil, errStuck
	}
}
