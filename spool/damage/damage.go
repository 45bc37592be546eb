// Package damage describes what cannot be read from the spool's logs, and tells errors that mean damage from others.
package damage

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Range is a stretch of a log that cannot be read: the positions [From, To).
type Range struct {
	// Feed is the feed whose log is damaged, or zero for the WAL log.
	Feed     feedback.FeedID
	From, To protocol.LSN
	// Cause says why the range cannot be read, in words for an operator.
	Cause string

	// NextKey is the first of Pebble's keys after the damaged tables, or nil if keys are merely missing. It tells a repair
	// which tables to replace, and means nothing outside the spool.
	NextKey []byte
}

// ErrMissing says that data within a view's range is not in the log. Either it was
// trimmed after the view was taken, or the log is damaged.
var ErrMissing = errors.New("data is missing from the spool")

// Is reports whether a read failed because data is unreadable or missing. Data is also missing once it is trimmed.
func Is(err error) bool { return Unreadable(err) || errors.Is(err, ErrMissing) }

// Unreadable reports whether err means that stored data is corrupt or its file is gone. It is false for errors that say
// nothing of the data, such as a lack of file descriptors.
func Unreadable(err error) bool {
	return pebble.IsCorruptionError(err) || protocol.CodeOf(err) == protocol.DataCorrupted ||
		errors.Is(err, syscall.EIO) || errors.Is(err, fs.ErrNotExist)
}
