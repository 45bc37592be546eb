package monitor

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// maxAge is how long one snapshot is used to answer requests, and statusTimeout is how long a request waits for a
	// snapshot.
	maxAge        = time.Second
	statusTimeout = 5 * time.Second
	// The history gets a sample after restFactor times as long as the last sample took, within minInterval and
	// maxInterval. So with thousands of slots the history gets coarser, and not more expensive.
	minInterval, maxInterval = 5 * time.Second, time.Minute
	restFactor               = 500
)

// These errors go to HTTP clients, who do not log in, so they have no details. The cause of errNoStatus is logged.
var (
	errNoStatus = errors.New("the relay could not read its status; its log says why")
	errStuck    = errors.New("the relay did not give its status in time")
)

// snapshot is a status with the time at which it was taken. Requests share it, so it must not be changed.
type snapshot struct {
	admin.Status
	at     time.Time
	failed bool
}

// sampler takes the relay's status for all requests and for the history. Only its run goroutine calls status.
type sampler struct {
	status func() (admin.Status, error)
	log    *zap.Logger
	// asks carries the requests for a snapshot. Each is a buffered channel for the answer.
	asks    chan chan<- *snapshot
	history history
}

func newSampler(status func() (admin.Status, error), log *zap.Logger) *sampler {
	return &sampler{status: status, log: log, asks: make(chan chan<- *snapshot)}
}

func (s *sampler) run(ctx context.Context) {
	for last := new(snapshot); ctx.Err() == nil; {
		began := time.Now()
		last = s.take(last)
		if !last.failed {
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
