package archive

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
)

const (
	// maxUploads is how many objects are uploaded at a time.
	maxUploads = 4
	// maxRecent is how many bytes of the catalog's changes the manifest itself carries.
	maxRecent = 32 << 10
	// maxCatalogObjects is how many objects the catalog may take before it is written anew.
	maxCatalogObjects = 32
)

// Draft is the next manifest, while its objects are uploaded. It must end with Commit or Abandon, and is not safe for
// concurrent use.
type Draft struct {
	Manifest
	writer *Writer
	ctx    context.Context

	uploads errgroup.Group
	// failed ends with the error of the first upload that fails.
	failed context.Context
	fail   context.CancelCauseFunc
	// added are the draft's own objects. obsolete has the entries that it has removed.
	added    []Entry
	obsolete []Entry
}

// Draft begins the next manifest. Its requests end with ctx.
func (w *Writer) Draft(ctx context.Context) *Draft {
	d := &Draft{Manifest: w.manifest.clone(), writer: w, ctx: ctx}
	d.failed, d.fail = context.WithCancelCause(ctx)
	d.uploads.SetLimit(maxUploads)
	return d
}

// put begins to upload an object. It waits while too many uploads are under way.
func (d *Draft) put(folder string, from protocol.LSN, content []byte) (Object, error) {
	o := d.writer.name(folder, from, content)
	d.added = append(d.added, Entry{Object: o})
	d.uploads.Go(func() error {
		if err := d.writer.store.Put(d.failed, o.Name, content); err != nil {
			d.fail(err)
		}
		return nil
	})
	return o, context.Cause(d.failed)
}

func putDocument[T document](d *Draft, folder string, from protocol.LSN, value T) (Object, error) {
	content, err := encode(value)
	if err != nil {
		return Object{}, err
	}
	return d.put(folder, from, content)
}

func (d *Draft) setIndex(id feedback.FeedID, index Index) {
	log := d.Logs[id]
	log.Index = index
	d.Logs[id] = log
}

// Add uploads a piece of a log, which must overlap nothing that the draft has.
func (d *Draft) Add(id feedback.FeedID, piece *Piece) (err error) {
	e := piece.Entry()
	if content := piece.finish(); content != nil {
		e.Object, err = d.put(folderOf(id), e.From.LSN, content)
		e.Stored = e.Object.Size
	}
	d.setIndex(id, d.Logs[id].Index.with(e))
	return err
}

// Remove takes a span out of a log. A piece that begins before the span is made to end there. Any other that reaches
// past the span stays whole, and so does the large item that it belongs to.
func (d *Draft) Remove(id feedback.FeedID, span feedback.Span) error {
	from, to := Key{LSN: span.From}, Key{LSN: span.To}
	if span.From >= span.To {
		return nil
	}
	if err := d.expand(id, to); err != nil {
		return err
	}
	if last, found := d.Logs[id].Index.at(to); found && last.From.Part > 0 {
		return d.Remove(id, feedback.Span{From: span.From, To: last.From.LSN})
	}
	if err := d.expand(id, from); err != nil {
		return err
	}
	var kept Index
	for _, e := range d.Logs[id].Index {
		switch {
		case !from.Before(e.To) || to.Before(e.To):
		case e.From.Before(from):
			e.To = from
		default:
			d.obsolete = append(d.obsolete, e)
			continue
		}
		kept = append(kept, e)
	}
	d.setIndex(id, kept)
	return nil
}

// expand replaces the pages that reach across a key with their entries. A page that is damaged stays as it is, since
// it may come back.
func (d *Draft) expand(id feedback.FeedID, key Key) error {
	for {
		index := d.Logs[id].Index
		e, found := index.at(key)
		if !found || e.Level == 0 || e.From == key {
			return nil
		}
		page, err := load[Index](d.ctx, d.writer.store, e.Object)
		if damage.Unreadable(err) {
			return nil
		}
		if err != nil {
			return err
		}
		i := index.after(key)
		d.setIndex(id, slices.Concat(index[:i], page.upTo(e.To), index[i+1:]))
		d.obsolete = append(d.obsolete, Entry{Object: e.Object})
	}
}

// Drop removes a log.
func (d *Draft) Drop(id feedback.FeedID) {
	d.obsolete = append(d.obsolete, d.Logs[id].Index...)
	delete(d.Logs, id)
}

// SetHistoryFiles replaces the timeline history files.
func (d *Draft) SetHistoryFiles(files HistoryFiles) (err error) {
	d.obsolete = append(d.obsolete, Entry{Object: d.WAL.HistoryFiles})
	d.WAL.HistoryFiles, err = putDocument(d, stateFolder, 0, files)
	return err
}

// WantsWholeCatalog reports whether the next point should have a copy of the catalog, and not only its changes.
func (m *Manifest) WantsWholeCatalog() bool {
	return m.Point == nil || len(m.Point.Catalog) >= maxCatalogObjects
}

// SetPoint replaces the restore point. Its catalog is that of the point before with some entries added, or with whole
// just those entries.
func (d *Draft) SetPoint(next Point, entries []catalog.JournalEntry, whole bool) error {
	switch {
	case !whole:
		next.Catalog, next.Recent = d.Point.Catalog, d.Point.Recent
	case d.Point != nil:
		for _, o := range d.Point.Catalog {
			d.obsolete = append(d.obsolete, Entry{Object: o})
		}
	}
	next.Recent = slices.Concat(next.Recent, entries)
	d.Point = &next
	size := 0
	for _, entry := range next.Recent {
		size += len(entry)
	}
	if size <= maxRecent && !whole {
		return nil
	}
	o, err := putDocument(d, stateFolder, 0, next.Recent)
	next.Catalog, next.Recent = append(slices.Clone(next.Catalog), o), nil
	return err
}

// fold puts entries of a log's index into pages, until few are left.
func (d *Draft) fold(id feedback.FeedID) (err error) {
	for err == nil {
		index := d.Logs[id].Index
		first, found := index.foldable()
		if !found {
			break
		}
		page := index[first : first+pageSize]
		e := page.summary()
		e.Object, err = putDocument(d, folderOf(id), e.From.LSN, page)
		d.setIndex(id, slices.Concat(index[:first], Index{e}, index[first+pageSize:]))
	}
	return err
}

// Commit waits for the uploads, and then replaces the manifest. After an error the Writer must be settled.
func (d *Draft) Commit() error {
	next, err := d.finish()
	if err != nil {
		d.Abandon()
		return err
	}
	d.fail(nil)
	d.writer.doubt = next
	return d.writer.Settle(d.ctx)
}

func (d *Draft) finish() (*change, error) {
	for id := range d.Logs {
		if err := d.fold(id); err != nil {
			return nil, err
		}
	}
	_ = d.uploads.Wait() // The uploads report through failed.
	if err := context.Cause(d.failed); err != nil {
		return nil, err
	}
	d.Serial++
	content, err := encode(d.Manifest)
	return &change{manifest: new(d.Manifest), content: content, obsolete: d.obsolete}, err
}

// Abandon gives the draft up, and has its objects deleted.
func (d *Draft) Abandon() {
	d.fail(nil)
	_ = d.uploads.Wait()
	d.writer.Garbage.add(d.added...)
}
