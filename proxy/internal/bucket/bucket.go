// Package bucket has the stores that an archive can lie in: a prefix of an S3-compatible bucket, or a directory.
package bucket

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/spool/archive"
)

// Store is an archive's store that counts its requests. It is safe for concurrent use.
type Store struct {
	store    archive.Store
	requests atomic.Uint64
}

// Open returns the store that the settings name. It makes no request.
func Open(settings config.Archive) (_ *Store, err error) {
	s := &Store{store: directory(settings.URL.Path)}
	if settings.URL.Bucket != "" {
		s.store, err = openS3(settings)
	}
	return s, err
}

// Requests returns how many requests were made.
func (s *Store) Requests() uint64 { return s.requests.Load() }

func (s *Store) done(verb, name string, err error) error {
	s.requests.Add(1)
	if err != nil {
		return fmt.Errorf("%s %s: %w", verb, name, err)
	}
	return nil
}

// Get is that of archive.Store.
func (s *Store) Get(ctx context.Context, name string) ([]byte, archive.Version, error) {
	content, version, err := s.store.Get(ctx, name)
	return content, version, s.done("read", name, err)
}

// Put is that of archive.Store.
func (s *Store) Put(ctx context.Context, name string, content []byte) error {
	return s.done("write", name, s.store.Put(ctx, name, content))
}

// Swap is that of archive.Store.
func (s *Store) Swap(ctx context.Context, name string, content []byte, old archive.Version) (archive.Version, error) {
	version, err := s.store.Swap(ctx, name, content, old)
	return version, s.done("write", name, err)
}

// Delete is that of archive.Store.
func (s *Store) Delete(ctx context.Context, name string) error {
	return s.done("delete", name, s.store.Delete(ctx, name))
}

// List is that of archive.Store.
func (s *Store) List(ctx context.Context, visit func(name string) error) error {
	return s.done("list", "the objects", s.store.List(ctx, visit))
}

// readAll reads an object of a known size.
func readAll(from io.Reader, size int64) ([]byte, error) {
	if size < 0 || size > archive.MaxObjectSize {
		return nil, fmt.Errorf("it has %d bytes, and the limit is %d", size, archive.MaxObjectSize)
	}
	content := make([]byte, size)
	_, err := io.ReadFull(from, content)
	return content, err
}
