package spool

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/walrelay/walrelay/protocol"
)

// WAL is the log of physical WAL: one gap-free run of bytes along one history.
//
// One goroutine may call Begin, Follow and the methods of a WALWriter. Everything
// else is safe for concurrent use.
type WAL struct {
	db      *database
	tables  *tableMaker
	catalog *Catalog
	health  *health

	// layoutMu orders changes of the layout, each from the catalog to the view.
	layoutMu sync.Mutex

	// viewMu orders the writers of view. It is never held during I/O.
	viewMu sync.Mutex
	view   atomic.Pointer[View]
}

func openWAL(env environment, catalog *Catalog) (_ *WAL, err error) {
	options := env.logOptions(walMemTableSize)
	w := &WAL{catalog: catalog, health: &health{alarm: env.alarm}}
	if w.db, err = env.openDatabase(env.path(walDir), options, true); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, w.db.abandon())
		}
	}()
	w.tables = newTableMaker(env, w.db, options, walDir)
	stored, err := getRecord[layout](catalog, layoutKey)
	if err != nil {
		return nil, err
	}
	view := &View{db: w.db, health: w.health, layout: &stored, changed: make(chan struct{})}
	if view.Started() {
		if view.end, err = view.findEnd(); err != nil {
			return nil, err
		}
	}
	if view.end < stored.Start {
		// All that it had is gone. It is recorded as just begun, since the next start may find no trace of the damage.
		last, _ := stored.branchAt(protocol.MaxLSN)
		view.end, stored.Branches = stored.Start, []branch{{Timeline: last.Timeline, From: stored.Start}}
		if !env.readOnly {
			if err := putRecord(catalog, layoutKey, stored); err != nil {
				return nil, err
			}
		}
	}
	if w.view.Store(view); w.db.suspect {
		w.health.suspect(everything)
	}
	return w, nil
}

// View returns the log's present state.
func (w *WAL) View() *View { return w.view.Load() }

// publish replaces the view with a changed copy, and wakes those who wait for that.
func (w *WAL) publish(change func(*View)) {
	w.viewMu.Lock()
	defer w.viewMu.Unlock()
	old := w.view.Load()
	next := *old
	next.changed = make(chan struct{})
	change(&next)
	w.view.Store(&next)
	close(old.changed)
}

// Source describes the WAL that an upstream offers.
type Source struct {
	SystemID    protocol.SystemID
	SegmentSize protocol.SegmentSize
	History     protocol.History
	// HistoryFiles has the content of each history file that the upstream has.
	HistoryFiles map[protocol.TimelineID][]byte
}

// Begin starts an unused log at the beginning of the segment that holds pos.
func (w *WAL) Begin(source Source, pos protocol.LSN) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	if w.View().Started() {
		return errors.New("the WAL log has already begun")
	}
	start := source.SegmentSize.Floor(pos)
	return w.startBranch(source, nil, start, start)
}

// Follow moves the log to a history with a newer timeline. Whatever the log holds
// past the fork is set aside: no reader sees it again, and it goes when the log is
// trimmed past the fork. The writer must have nothing pending.
func (w *WAL) Follow(source Source) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	view := w.View()
	fork := view.History().Fork(source.History)
	if source.SystemID != view.SystemID() || source.History.Tip() <= view.History().Tip() || fork == 0 {
		return fmt.Errorf("timeline %d of system %d does not follow from the WAL log", source.History.Tip(), source.SystemID)
	}
	start, end := view.Start(), min(view.End(), fork)
	if end < start {
		start = source.SegmentSize.Floor(end)
		end = start
	}
	kept := slices.DeleteFunc(slices.Clone(view.layout.Branches), func(b branch) bool { return b.From >= end })
	return w.startBranch(source, kept, start, end)
}

// startBranch makes the log [start, end), to be continued under the source's newest timeline.
func (w *WAL) startBranch(source Source, earlier []branch, start, end protocol.LSN) error {
	next := &layout{
		SystemID: source.SystemID, SegmentSize: source.SegmentSize, History: source.History,
		Branches: append(earlier, branch{Timeline: source.History.Tip(), From: end}),
		Start:    start,
	}
	var list changeList
	for timeline, content := range source.HistoryFiles {
		list.put(historyKey(timeline), content)
	}
	addRecord(&list, layoutKey, *next)
	if err := w.catalog.commit(list); err != nil {
		return err
	}
	w.publish(func(v *View) { v.layout, v.end, v.tail = next, end, tail{} })
	return nil
}

// HistoryFile returns a timeline's history file as the upstream gave it.
func (w *WAL) HistoryFile(timeline protocol.TimelineID) (content []byte, found bool, err error) {
	return w.catalog.read(historyKey(timeline))
}

// Trim removes the whole segments before pos, except the one with the log's last byte.
func (w *WAL) Trim(pos protocol.LSN) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	view := w.View()
	if view.End() == view.Start() {
		return nil
	}
	next := *view.layout
	next.Start = next.SegmentSize.Floor(min(pos, view.End()-1))
	if next.Start <= view.Start() {
		return nil
	}
	first, _ := next.branchAt(next.Start)
	next.Branches = next.Branches[slices.Index(next.Branches, first):]
	if err := putRecord(w.catalog, layoutKey, next); err != nil {
		return err
	}
	w.publish(func(v *View) { v.layout = &next })

	before, _ := view.layout.branchAt(view.Start())
	if err := w.db.trim(branch{}.bound(0), before.bound(view.Start()), first.bound(next.Start)); err != nil {
		return fmt.Errorf("trim WAL log: %w", err)
	}
	return nil
}

// Size returns the bytes on disk.
func (w *WAL) Size() uint64 { return w.db.size() }
