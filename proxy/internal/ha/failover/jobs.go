package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// maxJobs is how many slots of a standby are worked on at once, each on a connection of its own.
	maxJobs = 16
	// retryPause is how long a slot gets no new job after one has failed.
	retryPause = time.Second
	// maxIdle is how long an idle connection is kept for the next job. One that was kept for good would block DROP
	// DATABASE after a promotion.
	maxIdle = 2 * time.Second
)

// jobs runs the commands on one standby that can take long, so that no slot waits for another.
// One goroutine calls its methods.
type jobs struct {
	dialer *upstream.Dialer
	// ended is raised whenever a job has ended, or a seed has been created.
	ended   notify.Signal
	workers sync.WaitGroup
	turns   chan struct{}

	mu       sync.Mutex
	busy     map[protocol.SlotName]context.CancelFunc
	failures map[protocol.SlotName]failure
	idle     map[string][]idleConn
	seeds    map[string]*seed
}

type failure struct {
	err error
	at  time.Time
}

type idleConn struct {
	*upstream.Conn
	since time.Time
}

// seed is the temporary slot that the logical copies in one database are made from. It lasts as long as its session.
type seed struct {
	name protocol.SlotName
	end  context.CancelFunc
	failure
}

func newJobs(dialer *upstream.Dialer) *jobs {
	return &jobs{
		dialer: dialer, ended: notify.NewSignal(), turns: make(chan struct{}, maxJobs),
		busy: map[protocol.SlotName]context.CancelFunc{}, failures: map[protocol.SlotName]failure{},
		idle: map[string][]idleConn{}, seeds: map[string]*seed{},
	}
}

func (j *jobs) running() map[protocol.SlotName]bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	names := map[protocol.SlotName]bool{}
	for name := range j.busy {
		names[name] = true
	}
	return names
}

// failure returns the error of a slot's last job.
func (j *jobs) failure(name protocol.SlotName) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.failures[name].err
}

// connJob is a job that needs a connection to the standby.
type connJob func(context.Context, *upstream.Conn) error

// startIn is start for a job that needs a connection to a database. If database is empty, any will do.
func (j *jobs) startIn(ctx context.Context, name protocol.SlotName, database string, job connJob) (started bool) {
	return j.start(ctx, name, func(ctx context.Context) error { return j.onConnection(ctx, database, job) })
}

// start runs a job for a slot in the background, unless the slot's last job failed within retryPause.
func (j *jobs) start(ctx context.Context, name protocol.SlotName, job func(context.Context) error) (started bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if time.Since(j.failures[name].at) < retryPause {
		return false
	}
	ctx, cancel := context.WithCancel(ctx)
	j.busy[name] = cancel
	j.workers.Go(func() {
		defer cancel()
		err := j.inTurn(ctx, job)
		j.mu.Lock()
		defer j.mu.Unlock()
		delete(j.busy, name)
		delete(j.failures, name)
		if err != nil {
			j.failures[name] = failure{err: err, at: time.Now()}
		}
		j.ended.Raise()
	})
	return true
}

func (j *jobs) inTurn(ctx context.Context, job func(context.Context) error) error {
	select {
	case j.turns <- struct{}{}:
		defer func() { <-j.turns }()
		return job(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (j *jobs) onConnection(ctx context.Context, database string, job connJob) (err error) {
	var conn *upstream.Conn
	j.mu.Lock()
	if idle := j.idle[database]; len(idle) > 0 {
		conn, j.idle[database] = idle[len(idle)-1].Conn, idle[:len(idle)-1]
	}
	j.mu.Unlock()
	if conn == nil {
		if conn, err = j.dial(ctx, database); err != nil {
			return err
		}
	}
	if err := job(ctx, conn); err != nil {
		conn.Close()
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.idle[database] = append(j.idle[database], idleConn{Conn: conn, since: time.Now()})
	return nil
}

// dial returns a connection that outlives ctx. Each command binds its reads itself.
func (j *jobs) dial(ctx context.Context, database string) (*upstream.Conn, error) {
	conn, err := j.dialer.To(upstream.Target{Mode: upstream.Ordinary, Database: database}).Dial(ctx, upstream.ForSlotSync)
	if err != nil {
		return nil, fmt.Errorf("could not connect to the standby: %w", cmp.Or(errors.Unwrap(err), err))
	}
	conn.Detach()
	return conn, nil
}

// seed returns the name of a database's seed. begun says that the seed exists, is being created, or ended too
// recently to be tried again.
func (j *jobs) seed(database string) (name protocol.SlotName, begun bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if s := j.seeds[database]; s != nil {
		return s.name, s.at.IsZero() || time.Since(s.at) < retryPause
	}
	return "", false
}

func (j *jobs) seedFailure(database string) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.seeds[database].err
}

// plant starts creating a database's seed. The previous seed's error is reported until this seed exists.
func (j *jobs) plant(ctx context.Context, database string, relay protocol.SlotName) {
	j.mu.Lock()
	defer j.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	s := &seed{name: protocol.SlotName(fmt.Sprintf("%s_seed_%08x", relay, rand.Uint32())), end: cancel}
	if before := j.seeds[database]; before != nil {
		s.err = before.err
	}
	j.seeds[database] = s
	j.workers.Go(func() {
		defer cancel()
		err := j.runSeed(ctx, database, s)
		j.mu.Lock()
		defer j.mu.Unlock()
		s.failure = failure{err: err, at: time.Now()}
	})
}

// runSeed creates a seed, and keeps its session open. It returns when that session ends.
func (j *jobs) runSeed(ctx context.Context, database string, s *seed) error {
	conn, err := j.dial(ctx, database)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.CreateSeed(ctx, s.name); err != nil {
		return err
	}
	j.mu.Lock()
	s.err = nil
	j.mu.Unlock()
	j.ended.Raise()
	// Wait for the end of the session, which a recovery conflict can bring about.
	defer conn.BindReads(ctx, 0)()
	_, _ = conn.Next()
	return nil
}

// keepSeeds ends the seeds of all but the given databases, and closes connections that have been idle for maxIdle.
func (j *jobs) keepSeeds(databases map[string]bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	maps.DeleteFunc(j.seeds, func(database string, s *seed) bool {
		if !databases[database] {
			s.end()
		}
		return !databases[database]
	})
	j.closeIdle(maxIdle)
}

func (j *jobs) closeIdle(age time.Duration) {
	for database, idle := range j.idle {
		for len(idle) > 0 && time.Since(idle[0].since) >= age {
			idle[0].Close()
			idle = idle[1:]
		}
		j.idle[database] = idle
		if len(idle) == 0 {
			delete(j.idle, database)
		}
	}
}

// reset ends every job and connection, and waits for that.
func (j *jobs) reset() {
	j.keepSeeds(nil)
	j.mu.Lock()
	for _, cancel := range j.busy {
		cancel()
	}
	j.mu.Unlock()
	j.workers.Wait()
	j.closeIdle(0)
	clear(j.failures)
}
