package wal

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Log is the log of physical WAL: one gap-free run of bytes along one history, and any remnants from before that.
//
// One goroutine may call Begin, Follow and the methods of a Writer. Everything
// else is safe for concurrent use.
type Log struct {
	db      *store.Database
	tables  *store.TableMaker
	catalog *catalog.Catalog
	health  *store.Health

	// layoutMu orders changes of the layout, each from the catalog to the view.
	layoutMu sync.Mutex

	// viewMu orders the writers of view. It is never held during I/O.
	viewMu sync.Mutex
	view   atomic.Pointer[View]
	// arrival is replaced only by the goroutine that writes.
	arrival atomic.Pointer[Arrival]
}

// Open opens the log of a data directory and finds its end. Only package spool calls it.
func Open(env store.Environment, cat *catalog.Catalog) (_ *Log, err error) {
	options := env.LogOptions(store.WALMemTableSize)
	w := &Log{catalog: cat, health: store.NewHealth(env.Alarm)}
	if w.db, err = env.OpenDatabase(env.Path(store.WALDir), options, true); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, w.db.Abandon())
		}
	}()
	w.tables = store.NewTableMaker(env, w.db, options, store.WALDir)
	stored, err := cat.WALLayout()
	if err != nil {
		return nil, err
	}
	view := &View{log: w, changed: make(chan struct{})}
	view.setLayout((*layout)(&stored))
	if view.Started() {
		if view.end, err = view.findEnd(); err != nil {
			return nil, err
		}
	}
	if view.end < stored.Start {
		// Damage has taken every chunk. The log is recorded as just begun, since the next start may find no trace
		// of the damage.
		last, _ := view.layout.branchAt(protocol.MaxLSN)
		view.end = stored.Start
		stored.Branches = append(view.layout.branchesBefore(stored.Start),
			catalog.Branch{Timeline: last.Timeline, From: stored.Start})
		if !env.ReadOnly {
			if err := cat.PutWALLayout(stored, nil); err != nil {
				return nil, err
			}
		}
	}
	w.view.Store(view)
	w.arrival.Store(&Arrival{layout: view.layout, changed: make(chan struct{})})
	if w.db.Suspect {
		w.health.Suspect(store.Everything)
	}
	return w, nil
}

// View returns the log's present state.
func (w *Log) View() *View { return w.view.Load() }

// publish replaces the view with a changed copy, and wakes the readers that wait for a newer view.
func (w *Log) publish(change func(*View)) {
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

// Begin starts an unused log at the beginning of the segment that contains pos.
func (w *Log) Begin(source Source, pos protocol.LSN) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	if w.View().Started() {
		return errors.New("the WAL log has already begun")
	}
	start := source.SegmentSize.Floor(pos)
	return w.startBranch(source, start, start)
}

// Follow moves the log to a history with a newer timeline. Whatever the log has
// past the fork is set aside: no reader sees it again, and it goes when the log is
// trimmed past the fork. The writer must have nothing pending.
func (w *Log) Follow(source Source) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	view := w.View()
	fork := view.History().Fork(source.History)
	if source.SystemID != view.SystemID() || source.History.Tip() <= view.History().Tip() || fork == 0 {
		return fmt.Errorf("timeline %d of system %d does not follow from the WAL log", source.History.Tip(), source.SystemID)
	}
	start, end := view.Cached(), min(view.End(), fork)
	if end < start {
		start = source.SegmentSize.Floor(end)
		end = start
	}
	return w.startBranch(source, start, end)
}

// startBranch durably sets the log's extent to [start, end), and has it go on under the source's newest timeline.
func (w *Log) startBranch(source Source, start, end protocol.LSN) error {
	old := w.View().layout
	next := &layout{
		SystemID: source.SystemID, SegmentSize: source.SegmentSize, History: source.History,
		Branches: append(old.branchesBefore(end), catalog.Branch{Timeline: source.History.Tip(), From: end}),
		Start:    start, Remnants: old.Remnants.Within(feedback.Span{To: start}),
	}
	if err := w.catalog.PutWALLayout(catalog.WALLayout(*next), source.HistoryFiles); err != nil {
		return err
	}
	w.publish(func(v *View) {
		v.end, v.tail = end, tail{}
		v.cold.offered = v.cold.offered.Within(feedback.Span{To: next.SegmentSize.Floor(end)})
		v.setLayout(next)
	})
	return nil
}

// HistoryFile returns a timeline's history file as the upstream gave it.
func (w *Log) HistoryFile(timeline protocol.TimelineID) (content []byte, found bool, err error) {
	return w.catalog.HistoryFile(timeline)
}

// HistoryFiles returns all of those.
func (w *Log) HistoryFiles() (map[protocol.TimelineID][]byte, error) { return w.catalog.HistoryFiles() }

// Size returns the log's bytes on disk.
func (w *Log) Size() uint64 { return w.db.Size() }

// Shed frees Pebble's log files if they take more than allowed bytes. Their content stays, in a table.
func (w *Log) Shed(allowed uint64) error { return w.db.Shed(allowed) }

// Close closes the log's database. Only package spool calls it.
func (w *Log) Close() error { return w.db.FlushAndClose() }
