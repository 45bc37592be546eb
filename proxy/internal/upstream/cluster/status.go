package cluster

import (
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Status is a snapshot of how the relay stands with its upstream.
type Status struct {
	// State is the state of the WAL stream, and Since is when the stream entered it.
	State feedback.StreamState
	Since time.Time
	// Address is the server last reached, or else the first one configured.
	Address string
	// Problem says why the relay is not streaming.
	Problem *protocol.Error
	// DeadEnd says why the spool's WAL will get no further: a gap, a fork or another cluster. Unlike
	// Problem, it outlasts an outage and a restart, until a server is seen to continue the spool.
	DeadEnd *protocol.Error
	// AtDeadEnd is closed when DeadEnd is next set.
	AtDeadEnd <-chan struct{}
	// Warning says why the upstream may not be keeping the rows that consumers need.
	Warning string
	// Ack is the mode of acknowledgement that is in force.
	Ack feedback.AckMode
	// UpstreamEnd is how far the upstream's WAL was last known to reach.
	UpstreamEnd protocol.LSN
}

// Status returns the present state.
func (c *Cluster) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.status
	s.Ack, s.UpstreamEnd, s.AtDeadEnd = c.AckMode(), protocol.LSN(c.end.Load()), c.deadEnd.Next()
	return s
}

// Diverged returns an error while the upstream is known not to be the one that the spool came from.
func (c *Cluster) Diverged() error {
	if status := c.Status(); status.diverged() {
		return fmt.Errorf("the relay is halted: %w", status.Problem)
	}
	return nil
}

func (s Status) diverged() bool {
	return s.State == feedback.StreamHalted && s.Problem.Code == protocol.ObjectNotInPrerequisiteState
}

// update changes the status, and returns it as it was before.
func (c *Cluster) update(change func(*Status)) (before Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before = c.status
	change(&c.status)
	if c.status.State != before.State {
		c.status.Since = time.Now()
	}
	return before
}

// NoteEnd records how far the upstream's WAL reaches.
func (c *Cluster) NoteEnd(end protocol.LSN) { c.end.Store(uint64(end)) }

// NoteAddress records which server the relay has reached.
func (c *Cluster) NoteAddress(address string) { c.update(func(s *Status) { s.Address = address }) }

// NoteWarning replaces the status's warning, and reports whether there was none before.
func (c *Cluster) NoteWarning(warning string) (first bool) {
	return c.update(func(s *Status) { s.Warning = warning }).Warning == ""
}

// NoteContinues records that a server's WAL continues the spool's, and sets the stream's state. A paused stream keeps
// its problem.
func (c *Cluster) NoteContinues(state feedback.StreamState) {
	c.update(func(s *Status) {
		s.DeadEnd = nil
		if state != feedback.StreamPaused {
			s.State, s.Problem = state, nil
		}
	})
	c.storeShortfall()
}

// NoteFailure records why the WAL stream is in a state other than running, and logs the cause unless it is a repeat.
func (c *Cluster) NoteFailure(state feedback.StreamState, cause error) {
	c.role.Unreached()
	problem := protocol.Describe(cause)
	before := c.update(func(s *Status) {
		s.State, s.Problem = state, problem
		if state == feedback.StreamHalted && !problem.Code.Transient() {
			s.DeadEnd = problem
			c.deadEnd.Fire()
		}
	})
	if !before.diverged() && c.Diverged() != nil {
		c.interrupted.Fire()
	}
	if before.Problem == nil || before.Problem.Message != problem.Message {
		c.logFailure(state, cause)
	}
	c.storeShortfall()
}

func (c *Cluster) logFailure(state feedback.StreamState, cause error) {
	level, problem := zap.WarnLevel, protocol.Describe(cause)
	if state == feedback.StreamHalted {
		level = zap.ErrorLevel
	}
	fields := []zap.Field{zap.String("state", string(state)), zap.Error(cause)}
	if problem.Detail != "" {
		fields = append(fields, zap.String("detail", problem.Detail))
	}
	if problem.Hint != "" {
		fields = append(fields, zap.String("hint", problem.Hint))
	}
	c.log.Log(level, "not streaming from the upstream", fields...)
}

// storeShortfall records why the spool's end is not the end of the WAL, since after a restart the
// upstream may not be there to say so again. It writes only if the record would otherwise mislead.
func (c *Cluster) storeShortfall() {
	status, record := c.Status(), c.Record()
	end := record.End
	if view := c.wal.View(); c.config.Physical && view.Started() {
		end = feedback.EndToRecord(record.End, status.UpstreamEnd, view.End())
	}
	if messageOf(status.DeadEnd) == messageOf(record.DeadEnd) && end == record.End {
		return
	}
	if err := c.Store(func(u *catalog.Upstream) { u.DeadEnd, u.End = status.DeadEnd, end }); err != nil {
		c.log.Error("could not store whether the spool lacks WAL", zap.Error(err))
	}
}

func messageOf(problem *protocol.Error) string {
	if problem == nil {
		return ""
	}
	return problem.Message
}
