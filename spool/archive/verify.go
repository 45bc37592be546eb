package archive

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// verifiers is how many objects Verify fetches at a time.
const verifiers = 4

// Verify fetches every object that the manifest leads to, and checks it. It brings Damage up to date, and describes
// the faults that lie outside the logs. It tells progress how many of the logs' bytes it has read.
func (r *Reader) Verify(ctx context.Context, progress func(done uint64)) (faults []string, err error) {
	m := r.Manifest()
	switch stored, _, err := ReadManifest(ctx, r.cache.store); {
	case damage.Unreadable(err):
		faults = append(faults, protocol.Describe(err).Message)
	case err != nil:
		return nil, err
	case stored == nil:
		faults = append(faults, protocol.Describe(damaged(ManifestName, "is missing")).Message)
	}
	for _, o := range m.stateObjects() {
		_, err := o.fetch(ctx, r.cache.store)
		if err != nil && !damage.Unreadable(err) {
			return nil, err
		}
		if err != nil && slices.Contains(r.Manifest().stateObjects(), o) {
			faults = append(faults, protocol.Describe(err).Message)
		}
	}
	v := verifier{reader: r, progress: progress}
	v.group, v.ctx = errgroup.WithContext(ctx)
	v.group.SetLimit(verifiers)
	for _, id := range slices.Sorted(maps.Keys(m.Logs)) {
		if err == nil {
			err = v.walk(m.Logs[id].Index)
		}
	}
	if failure := v.group.Wait(); failure != nil {
		return nil, failure
	}
	r.renewed(m) // An object that has been replaced meanwhile is no damage.
	return faults, err
}

type verifier struct {
	reader *Reader
	group  *errgroup.Group
	ctx    context.Context

	done atomic.Uint64
	// progressMu lets one call of progress run at a time.
	progressMu sync.Mutex
	progress   func(done uint64)
}

func (v *verifier) walk(index Index) error {
	for _, e := range index {
		switch {
		case v.ctx.Err() != nil:
			return context.Cause(v.ctx)
		case e.Idle():
		case e.Level == 0:
			v.group.Go(func() error { return v.checkPiece(e) })
		default:
			page, err := load[Index](v.ctx, v.reader.cache.store, e.Object)
			if err := v.note(e, err); err != nil {
				return err
			}
			if err := v.walk(page.upTo(e.To)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (v *verifier) checkPiece(e Entry) error {
	_, err := e.Object.fetch(v.ctx, v.reader.cache.store)
	v.progressMu.Lock()
	defer v.progressMu.Unlock()
	v.progress(v.done.Add(e.Stored))
	return v.note(e, err)
}

// note records the outcome of a fetch. It returns an error that says nothing of the object.
func (v *verifier) note(e Entry, err error) error {
	if err != nil && !damage.Unreadable(err) {
		return err
	}
	v.reader.observe(e, err)
	return nil
}
