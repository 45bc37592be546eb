package mirror

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// trimInterval spaces out trims, since each trim flushes a memtable.
const trimInterval = 5 * time.Second

// keepFollowing copies the first relay's catalog until ctx ends, and reconnects after each failure. Unlike an
// ingest.Loop it does not back off, because a first relay that has just started waits only briefly for a hello.
func (m *Mirror) keepFollowing(ctx context.Context) {
	for {
		err := m.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		m.noteProblem(err)
		pause := retryPause
		if protocol.CodeOf(err) == protocol.ProtocolViolation {
			pause = versionPause
		}
		notify.Pause(ctx, pause, nil)
	}
}

// noteProblem has the status show why a connection ended, and logs the cause unless it is the same as last time.
func (m *Mirror) noteProblem(err error) {
	if upstream.RefusedByMirror(err) { // That is likely to be this relay's own address.
		err = errors.New("no first relay answers at mirror.of")
	}
	cause := protocol.Describe(err)
	text := cause.Message
	if cause.Hint != "" {
		text += ". " + cause.Hint
	}
	m.mu.Lock()
	repeated := text == m.problem
	m.problem = text
	m.mu.Unlock()
	if !repeated {
		m.log.Warn("not copying the first relay", zap.Error(err), zap.String("hint", cause.Hint))
	}
}

// follow polls for changes on one connection, and returns why the connection ended.
func (m *Mirror) follow(ctx context.Context) error {
	conn, err := m.dialer.Dial(ctx, upstream.ForMirror)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer m.greeted.Store(false)
	for {
		if err := m.poll(ctx, conn); err != nil {
			return err
		}
		m.greeted.Store(true)
		m.admitted.Fire()
	}
}

// poll confirms what the mirror has, asks for the changes since, and stores them.
func (m *Mirror) poll(ctx context.Context, conn *upstream.Conn) error {
	m.mu.Lock()
	r := m.request()
	r.Sync = &syncRequest{
		Has: m.last.Version, NeedsSlot: m.needsSlot(), Resumes: !m.greeted.Load(),
		Complete: m.level && m.greeted.Load(), PromoteAfter: time.Duration(m.promoteAfter.Load()),
	}
	if view := m.spool.WAL().View(); view.Started() && len(lacking(view, m.last)) == 0 {
		r.Sync.WALFrom = max(view.Start(), m.last.WAL.Start)
	}
	m.mu.Unlock()
	rows, err := conn.Query(r.command())
	if err != nil {
		return err
	}
	m.dialer.noteHeard()
	st, entries, err := decodeAnswer[state](rows)
	if err != nil {
		return err
	}
	news, err := m.apply(ctx, st, entries)
	if news.caughtUp {
		m.log.Info("the mirror has caught up, and can be promoted")
	}
	if news.connected {
		m.log.Info("copying the first relay",
			zap.String("name", string(st.Name)), zap.Bool("acknowledgements_wait", st.Waits))
	}
	if err == nil && r.Sync.NeedsSlot {
		m.begin.Store(uint64(st.WAL.Start))
	}
	return err
}

// answerNews is what an answer has changed that deserves a line in the log.
type answerNews struct {
	// connected says that the answer was the first one after a start or a problem.
	connected bool
	// caughtUp says that the copy has become complete.
	caughtUp bool
}

// apply stores an answer's changes to the catalog, and brings the logs and their streams in line with the result.
func (m *Mirror) apply(ctx context.Context, st state, entries []catalog.JournalEntry) (news answerNews, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if (st.WAL.End != 0) != m.config.Upstream.Physical {
		return news, errors.New("the mirror and the first relay differ in upstream.physical")
	}
	if err := m.adopt(st); err != nil {
		return news, err
	}
	if err := m.spool.Catalog().Apply(entries); err != nil {
		return news, err
	}
	if err := m.loadStamp(); err != nil {
		return news, err
	}
	if err := m.reconcile(&st); err != nil {
		return news, err
	}
	news.caughtUp, err = m.judgeProgress(st)
	if err != nil {
		return news, err
	}
	news.connected = m.problem != "" || m.last.Lineage == 0
	m.last, m.goal, m.lastSeen, m.problem = st, st, time.Now(), ""
	m.startCopies(ctx)
	return news, m.trim(st)
}

// judgeProgress records whether the mirror has fallen behind or caught up, and its permit. It reports whether the copy
// has just become complete.
func (m *Mirror) judgeProgress(st state) (caughtUp bool, err error) {
	if view := m.spool.WAL().View(); view.Started() && view.End() < st.WAL.Start {
		return false, m.fallBehind()
	}
	reached := m.goal.Lineage != 0 && m.reached(m.goal)
	if reached && m.role.State != feedback.RoleCompleteMirror {
		if err := m.step(feedback.OnCaughtUp); err != nil {
			return false, err
		}
		caughtUp = true
	}
	m.level = reached && m.goal.Waits && st.Waits && m.greeted.Load()
	return caughtUp, m.holdPermit(st, reached)
}

// reached reports whether the mirror's logs have all that the first relay had in a state.
func (m *Mirror) reached(st state) bool {
	for id, c := range m.copies {
		if theirs, known := st.Feeds[id]; !known || c.log.View().End < theirs.End {
			return false
		}
	}
	view := m.spool.WAL().View()
	return m.cluster.Identity().SystemID != 0 && (st.WAL.End == 0 || view.End() >= st.WAL.End) &&
		len(lacking(view, st)) == 0 && !startsLate(view, st)
}

// trim removes from each log what the first relay has trimmed, at most once in trimInterval.
func (m *Mirror) trim(st state) (err error) {
	if time.Since(m.trimmedAt) < trimInterval {
		return nil
	}
	m.trimmedAt = time.Now()
	for id, c := range m.copies {
		err = errors.Join(err, c.log.Trim(st.Feeds[id].Start))
	}
	if m.spool.WAL().View().Started() {
		err = errors.Join(err, m.spool.WAL().Trim(st.WAL.Start, st.Remnants...))
	}
	return err
}
