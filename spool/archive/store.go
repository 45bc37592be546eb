package archive

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/walrelay/walrelay/protocol"
)

// Version names one content of an object. The empty Version stands for an object that does not exist.
type Version string

var (
	// ErrNotFound says that the store works, and has no such object.
	ErrNotFound = errors.New("there is no such object")
	// ErrChanged says that a conditional write has found another version.
	ErrChanged = errors.New("the object has changed")
)

// Store is a bucket or a directory. A write is durable when it returns, and is seen whole or not at all. One that has
// failed may still take effect. A Store is safe for concurrent use.
type Store interface {
	Get(ctx context.Context, name string) ([]byte, Version, error)
	Put(ctx context.Context, name string, content []byte) error
	// Swap is Put on the condition that the object has the version old.
	Swap(ctx context.Context, name string, content []byte, old Version) (Version, error)
	// Delete removes an object, if it exists.
	Delete(ctx context.Context, name string) error
	// List calls visit with the name of each object.
	List(ctx context.Context, visit func(name string) error) error
}

// ErrUnconditional refuses a store in which a lease would fence nobody.
var ErrUnconditional error = protocol.Errorf(protocol.FeatureNotSupported,
	"the archive's store does not honour conditional writes").
	WithDetail("Two relays could then overwrite each other's archive.").
	WithHint("Use a store that supports If-Match and If-None-Match on PUT.")

// Probe makes sure that a store honours both conditions of a write.
func Probe(ctx context.Context, store Store) (err error) {
	name := "probe-" + rand.Text()
	first, err := store.Swap(ctx, name, []byte("first"), "")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Delete(ctx, name)) }()
	if _, err := store.Swap(ctx, name, []byte("second"), first); errors.Is(err, ErrChanged) {
		return ErrUnconditional
	} else if err != nil {
		return err
	}
	for _, stale := range []Version{"", first} {
		if _, err := store.Swap(ctx, name, []byte("third"), stale); err == nil {
			return ErrUnconditional
		} else if !errors.Is(err, ErrChanged) {
			return err
		}
	}
	return nil
}
