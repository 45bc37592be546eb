package archive

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// ErrFenced says that another directory has taken the archive's lease.
var ErrFenced = errors.New("another relay has taken over the archive")

// Writer holds an archive's lease. Only its Garbage is safe for concurrent use.
type Writer struct {
	store Store
	// Garbage gets the objects that the manifest no longer leads to.
	Garbage *Garbage

	// manifest is the last one that is known to be stored, with that version.
	manifest *Manifest
	version  Version
	epoch    uint64
	// named counts the names that were given out.
	named uint64
	// doubt is a manifest whose write has failed, and may take effect all the same. No other is written before it.
	doubt *change
}

// change is a manifest with its encoding, and with the entries that it no longer leads to.
type change struct {
	manifest *Manifest
	content  []byte
	obsolete []Entry
}

// NewHolder returns a name for a directory in a role, which no other directory has.
func NewHolder(role feedback.Role) feedback.ArchiveHolder {
	return feedback.ArchiveHolder{Lineage: role.Lineage, Generation: role.Generation, ID: rand.Uint64() | 1}
}

// Lease makes a holder the archive's only writer. found and version are what ReadManifest has just returned. It fails
// with ErrChanged if the manifest has been replaced since.
func Lease(
	ctx context.Context, to Store, found *Manifest, version Version, holder feedback.ArchiveHolder,
) (*Writer, error) {
	next := found.clone()
	next.Holder, next.Epoch, next.Serial = holder, next.Epoch+1, next.Serial+1
	content, err := encode(next)
	if err == nil {
		version, err = to.Swap(ctx, ManifestName, content, version)
	}
	if err != nil {
		return nil, err
	}
	return &Writer{store: to, Garbage: &Garbage{store: to}, manifest: &next, version: version, epoch: next.Epoch}, nil
}

// Manifest returns the last one that is known to be stored.
func (w *Writer) Manifest() *Manifest { return w.manifest }

// name returns the reference to a new object.
func (w *Writer) name(folder string, from protocol.LSN, content []byte) Object {
	w.named++
	return Object{
		Name: fmt.Sprintf("%s/%016x-%x-%x", folder, uint64(from), w.epoch, w.named),
		Size: uint64(len(content)), CRC: crc32.Checksum(content, store.Castagnoli),
	}
}

// Unsettled reports whether the last write of the manifest has failed, and may take effect all the same.
func (w *Writer) Unsettled() bool { return w.doubt != nil }

// Settle writes the manifest again whose write has failed, if there is one. It must succeed before the next Draft.
func (w *Writer) Settle(ctx context.Context) error {
	if w.doubt == nil {
		return nil
	}
	version, err := w.store.Swap(ctx, ManifestName, w.doubt.content, w.version)
	if errors.Is(err, ErrChanged) { // Perhaps by the earlier attempt.
		version, err = w.versionIfStored(ctx, w.doubt.manifest)
	}
	if err != nil {
		return err
	}
	w.Garbage.add(w.doubt.obsolete...)
	w.manifest, w.version, w.doubt = w.doubt.manifest, version, nil
	return nil
}

// Confirm fails unless the stored manifest is the one that this writer has last written.
func (w *Writer) Confirm(ctx context.Context) error {
	_, err := w.versionIfStored(ctx, w.manifest)
	return err
}

func (w *Writer) versionIfStored(ctx context.Context, want *Manifest) (Version, error) {
	stored, version, err := ReadManifest(ctx, w.store)
	switch {
	case err != nil:
		return "", err
	case stored == nil:
		return "", damaged(ManifestName, "is missing")
	case stored.Epoch > w.epoch || stored.Epoch == w.epoch && stored.Holder != want.Holder:
		return "", ErrFenced
	case stored.Serial != want.Serial:
		return "", damaged(ManifestName, "is not the one that was last written")
	}
	return version, nil
}
