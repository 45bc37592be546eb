package spooltest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/spool/archive"
)

// Store is an archive's store in memory. The zero value is an empty one.
type Store struct {
	mu      sync.Mutex
	objects map[string]storedObject
	writes  int
	// After, if set, is called once a write has taken effect. Its error is that of the write.
	After func(name string) error
}

type storedObject struct {
	content []byte
	version archive.Version
}

// Get is that of archive.Store.
func (s *Store) Get(_ context.Context, name string) ([]byte, archive.Version, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o, found := s.objects[name]
	if !found {
		return nil, "", archive.ErrNotFound
	}
	return slices.Clone(o.content), o.version, nil
}

// Put is that of archive.Store.
func (s *Store) Put(_ context.Context, name string, content []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.putLocked(name, content)
	return err
}

func (s *Store) putLocked(name string, content []byte) (_ archive.Version, err error) {
	if s.objects == nil {
		s.objects = map[string]storedObject{}
	}
	s.writes++
	s.objects[name] = storedObject{content: slices.Clone(content), version: archive.Version(fmt.Sprint(s.writes))}
	if s.After != nil {
		err = s.After(name)
	}
	return s.objects[name].version, err
}

// Swap is that of archive.Store.
func (s *Store) Swap(_ context.Context, name string, content []byte, old archive.Version) (archive.Version, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects[name].version != old {
		return "", archive.ErrChanged
	}
	return s.putLocked(name, content)
}

// Delete is that of archive.Store.
func (s *Store) Delete(_ context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.objects, name)
	return nil
}

// List is that of archive.Store.
func (s *Store) List(_ context.Context, visit func(string) error) error {
	for _, name := range s.Names() {
		if err := visit(name); err != nil {
			return err
		}
	}
	return nil
}

// Names returns those of all objects, in order.
func (s *Store) Names() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.objects))
}

// Archive is an archive with its lease, and a reader that follows it.
type Archive struct {
	*Store
	Writer *archive.Writer
	Reader *archive.Reader
}

// Lease takes the lease of the archive in a store, which may be empty. The reader has so little memory that it evicts.
func Lease(t *testing.T, store *Store) Archive {
	t.Helper()
	found, version, err := archive.ReadManifest(t.Context(), store)
	must(t, err)
	a := Archive{Store: store, Reader: archive.NewReader(store, 1<<20)}
	t.Cleanup(a.Reader.Close)
	a.Writer, err = archive.Lease(t.Context(), store, found, version, archive.NewHolder(feedback.Role{Lineage: 1}))
	must(t, err)
	a.Reader.Use(a.Writer.Manifest())
	return a
}

// Change commits what edit does to a draft, and deletes the garbage.
func (a Archive) Change(t *testing.T, edit func(*archive.Draft)) {
	t.Helper()
	draft := a.Writer.Draft(t.Context())
	edit(draft)
	must(t, draft.Commit())
	a.Reader.Use(a.Writer.Manifest())
	must(t, a.Writer.Garbage.Collect(t.Context()))
}
