package problems

import (
	"regexp"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// linger is how long a problem must be gone before it counts as ended. One that comes back sooner, as a full spool
	// does, goes on as the same problem.
	linger = 5 * time.Second
	// maxCauses is how many different causes of one problem are logged.
	maxCauses = 8
)

// Journal remembers when each problem began, and logs its beginning, each new cause, and its end. It is safe for
// concurrent use.
type Journal struct {
	log *zap.Logger

	mu sync.Mutex
	// latest is the time of the newest list. open has the problems that have not ended.
	latest time.Time
	open   map[identity]*episode
}

// identity tells a problem from all others, and stays the same while the problem lasts.
type identity struct {
	kind    admin.ProblemKind
	subject string
	// cause is set only for a problem of the set-up, where a subject can have several of one kind.
	cause string
}

// episode is a problem from its beginning to its end.
type episode struct {
	last  admin.Problem
	began time.Time
	// goneSince is the time of the first list in a row that lacked the problem. It is zero while the problem is there.
	goneSince time.Time
	// logged has the causes that the log has, without their figures.
	logged []string
}

// figures matches the numbers and LSNs in a cause.
var figures = regexp.MustCompile(`[0-9A-F]+/[0-9A-F]+|[0-9]+`)

func withoutFigures(cause string) string { return figures.ReplaceAllString(cause, "") }

func identify(p admin.Problem) identity {
	id := identity{kind: p.Kind, subject: p.Subject}
	if _, ofSetup := p.Kind.SetupTopic(); ofSetup {
		id.cause = withoutFigures(p.Cause)
	}
	return id
}

// NewJournal returns a journal without problems.
func NewJournal(log *zap.Logger) *Journal { return &Journal{log: log, open: map[identity]*episode{}} }

// Note takes in the list as it was at some time, and sets each problem's Since. A list that is older than the last one
// changes nothing in the journal.
func (j *Journal) Note(at time.Time, list []admin.Problem) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !at.Before(j.latest) {
		j.latest = at
		j.updateLocked(at, list)
	}
	for i, p := range list {
		list[i].Since = at
		if e := j.open[identify(p)]; e != nil {
			list[i].Since = e.began
		}
	}
}

func (j *Journal) updateLocked(at time.Time, list []admin.Problem) {
	present := map[identity]bool{}
	for _, p := range list {
		id, message := identify(p), "a problem has changed"
		if j.open[id] == nil {
			j.open[id], message = &episode{began: at}, "a problem began"
		}
		e := j.open[id]
		changed := p.Cause != e.last.Cause || p.Level != e.last.Level
		present[id], e.last, e.goneSince = true, p, time.Time{}
		if changed {
			j.logOnce(e, message)
		}
	}
	for id, e := range j.open {
		switch {
		case present[id]:
		case e.goneSince.IsZero():
			e.goneSince = at
		case at.Sub(e.goneSince) >= linger:
			delete(j.open, id)
			j.log.Info("a problem ended", zap.String("kind", string(id.kind)), zap.String("subject", id.subject),
				zap.Duration("lasted", e.goneSince.Sub(e.began).Round(time.Millisecond)))
		}
	}
}

// logOnce logs a problem as it is now, unless the log has it with that cause already.
func (j *Journal) logOnce(e *episode, message string) {
	p, level := e.last, zap.WarnLevel
	cause := string(p.Level) + withoutFigures(p.Cause)
	if len(e.logged) == maxCauses || slices.Contains(e.logged, cause) {
		return
	}
	e.logged = append(e.logged, cause)
	if p.Level == admin.Failure {
		level = zap.ErrorLevel
	}
	fields := []zap.Field{
		zap.String("kind", string(p.Kind)), zap.String("subject", p.Subject), zap.String("cause", p.Cause),
	}
	if p.Detail != "" {
		fields = append(fields, zap.String("detail", p.Detail))
	}
	j.log.Log(level, message, append(fields, zap.String("remedy", p.Remedy))...)
}
