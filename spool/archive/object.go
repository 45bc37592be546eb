package archive

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"regexp"
	"strconv"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// MaxObjectSize bounds an object, before compression and after it. Only a copy of the catalog can come near it.
const MaxObjectSize = 1 << 30

// Object refers to an object that never changes.
type Object struct {
	Name string `json:"name"`
	Size uint64 `json:"size"`
	CRC  uint32 `json:"crc"`
}

const stateFolder = "state"

func folderOf(log feedback.FeedID) string {
	if log == 0 {
		return "wal"
	}
	return fmt.Sprintf("feed-%x", uint32(log))
}

// objectName is what the name of an object says.
type objectName struct {
	// folder is stateFolder, or that of log.
	folder string
	log    feedback.FeedID
	from   protocol.LSN
	epoch  uint64
}

var namePattern = regexp.MustCompile(`^(state|wal|feed-([0-9a-f]{1,8}))/([0-9a-f]{16})-([0-9a-f]{1,16})-[0-9a-f]+$`)

// parseName reports whether a name is one that a Writer gives out.
func parseName(name string) (parsed objectName, ours bool) {
	match := namePattern.FindStringSubmatch(name)
	if match == nil {
		return parsed, false
	}
	number := func(digits string) uint64 {
		n, _ := strconv.ParseUint(digits, 16, 64) // The pattern has checked it. An absent number is zero.
		return n
	}
	return objectName{
		folder: match[1], log: feedback.FeedID(number(match[2])), from: protocol.LSN(number(match[3])),
		epoch: number(match[4]),
	}, true
}

// damaged returns the error for an object that is not what its reference says.
func damaged(name, how string) error {
	return protocol.Errorf(protocol.DataCorrupted, "the archive's object %s %s", name, how).
		WithHint("Put the object back from a copy of the archive. walrelay verify lists all such objects.")
}

// fetch returns an object's content, once it has checked that.
func (o Object) fetch(ctx context.Context, from Store) ([]byte, error) {
	content, _, err := from.Get(ctx, o.Name)
	switch {
	case errors.Is(err, ErrNotFound):
		return nil, damaged(o.Name, "is missing")
	case err != nil:
		return nil, err
	case uint64(len(content)) != o.Size || crc32.Checksum(content, store.Castagnoli) != o.CRC:
		return nil, damaged(o.Name, "has changed since it was written")
	}
	return content, nil
}

// The options are valid, so neither constructor fails.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1),
			zstd.WithWindowSize(1<<20))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxObjectSize))
		return d
	})
)

// HistoryFiles has the content of each timeline history file.
type HistoryFiles map[protocol.TimelineID][]byte

// document lists what is stored as JSON.
type document interface {
	Manifest | Index | HistoryFiles | []catalog.JournalEntry
}

func encode[T document](value T) ([]byte, error) {
	text, err := json.Marshal(value)
	if err == nil && len(text) > MaxObjectSize {
		err = fmt.Errorf("an object of the archive would have %d bytes, and the limit is %d", len(text), MaxObjectSize)
	}
	return encoder().EncodeAll(text, nil), err
}

func decode[T document](name string, content []byte) (value T, err error) {
	text, err := decoder().DecodeAll(content, nil)
	if err == nil {
		err = json.Unmarshal(text, &value)
	}
	if err != nil {
		return value, damaged(name, "cannot be decoded: "+err.Error())
	}
	return value, nil
}

// load fetches and decodes an object.
func load[T document](ctx context.Context, from Store, o Object) (value T, err error) {
	content, err := o.fetch(ctx, from)
	if err != nil {
		return value, err
	}
	return decode[T](o.Name, content)
}
