package archive

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// ManifestName is that of the object which is written before any in a folder, and is never deleted.
	ManifestName = "manifest"
	// format is that of the archives which this release writes and reads.
	format = 1
)

// Manifest says what an archive has. Once stored it is immutable.
type Manifest struct {
	Format int                    `json:"format"`
	Holder feedback.ArchiveHolder `json:"holder"`
	// Epoch counts the leases, and Serial the manifests.
	Epoch  uint64 `json:"epoch"`
	Serial uint64 `json:"serial"`
	// Logs has the WAL log under the number zero.
	Logs map[feedback.FeedID]Log `json:"logs"`
	WAL  WAL                     `json:"wal,omitzero"`
	// Point is nil until the first upload is complete.
	Point *Point `json:"point,omitempty"`
}

// Log is the archive's part of one log.
type Log struct {
	// Begin is that of the feed's record. History is the one that the log's content lies on.
	Begin   protocol.LSN     `json:"begin,omitzero"`
	History protocol.History `json:"history"`
	Index   Index            `json:"index"`
}

// WAL describes the cluster that the WAL log comes from.
type WAL struct {
	SystemID     protocol.SystemID    `json:"system_id,string"`
	SegmentSize  protocol.SegmentSize `json:"segment_size"`
	HistoryFiles Object               `json:"history_files"`
	// Abandoned is the position before which the upstream is known not to have the WAL that the index lacks.
	Abandoned protocol.LSN `json:"abandoned,omitzero"`
	// Known is how far the relay knew the WAL to reach when it last wrote, if the index was not about to get there.
	Known protocol.LSN `json:"known,omitzero"`
}

// Point is a relay at one instant.
type Point struct {
	Time time.Time `json:"time"`
	// Generation is that of the relay, and Stamp that of its catalog.
	Generation uint32                           `json:"generation"`
	Stamp      feedback.Stamp                   `json:"stamp"`
	Ends       map[feedback.FeedID]protocol.LSN `json:"ends"`
	Upstream   catalog.Upstream                 `json:"upstream"`
	// The catalog is the entries in the objects Catalog, and then those in Recent. The first ones replace all records.
	Catalog []Object               `json:"catalog"`
	Recent  []catalog.JournalEntry `json:"recent,omitempty"`
}

// ReadManifest returns an archive's manifest, or nil if the store has none.
func ReadManifest(ctx context.Context, from Store) (*Manifest, Version, error) {
	content, version, err := from.Get(ctx, ManifestName)
	if errors.Is(err, ErrNotFound) {
		return nil, "", nil
	}
	if err != nil {
		return nil, "", err
	}
	m, err := decode[Manifest](ManifestName, content)
	if err == nil && m.Format != format {
		err = protocol.Errorf(protocol.FeatureNotSupported,
			"the archive has format %d, and this walrelay reads format %d", m.Format, format).
			WithHint("Use the release that wrote it, or a later one.")
	}
	if err != nil {
		return nil, "", err
	}
	return &m, version, nil
}

// clone returns a copy whose logs may be replaced. m may be nil.
func (m *Manifest) clone() Manifest {
	next := Manifest{Format: format}
	if m != nil {
		next = *m
	}
	logs := map[feedback.FeedID]Log{}
	maps.Copy(logs, next.Logs)
	next.Logs = logs
	return next
}

// Size returns the bytes that the logs and the catalog take in the store.
func (m *Manifest) Size() (size uint64) {
	for _, log := range m.Logs {
		size += log.Index.SizeOf(feedback.Span{To: protocol.MaxLSN})
	}
	for _, o := range m.stateObjects() {
		size += o.Size
	}
	return size
}

// stateObjects returns the objects that belong to no log.
func (m *Manifest) stateObjects() (objects []Object) {
	if m.Point != nil {
		objects = slices.Clone(m.Point.Catalog)
	}
	if m.WAL.HistoryFiles != (Object{}) {
		objects = append(objects, m.WAL.HistoryFiles)
	}
	return objects
}

// ReadCatalog returns the entries that make the point's catalog, when they are applied together.
func (p *Point) ReadCatalog(ctx context.Context, from Store) (all []catalog.JournalEntry, err error) {
	for _, o := range p.Catalog {
		entries, err := load[[]catalog.JournalEntry](ctx, from, o)
		if err != nil {
			return nil, err
		}
		all = append(all, entries...)
	}
	return append(all, p.Recent...), nil
}

// ReadHistoryFiles returns the timeline history files.
func (w WAL) ReadHistoryFiles(ctx context.Context, from Store) (HistoryFiles, error) {
	if w.HistoryFiles == (Object{}) {
		return HistoryFiles{}, nil
	}
	return load[HistoryFiles](ctx, from, w.HistoryFiles)
}
