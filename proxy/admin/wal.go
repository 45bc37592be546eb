package admin

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
)

// WALRequest asks for a file as a WAL archive would have it.
type WALRequest struct {
	// File is the name of a segment or of a timeline history file.
	File string `json:"file"`
	// Whole makes a segment that is not full count as missing. Otherwise such a segment is padded with zeros.
	Whole bool `json:"whole,omitzero"`
	// AllowIncomplete lets a gap, or the end of a spool that lacks WAL, pass for the end of the WAL.
	AllowIncomplete bool `json:"allow_incomplete,omitzero"`
	// SystemID identifies the server that asks, and LocalEnd is the end of the WAL in that server's own copy of the
	// segment. Either is zero if it is not known.
	SystemID protocol.SystemID `json:"system_id,omitzero"`
	LocalEnd protocol.LSN      `json:"local_end,omitzero"`
}

// For returns the request with SystemID and LocalEnd filled in from the server that is to get the file at path. It
// changes nothing unless path is in a pg_wal directory.
func (r WALRequest) For(path string) WALRequest {
	dir := filepath.Dir(path)
	if filepath.Base(dir) != "pg_wal" {
		return r
	}
	// A file that cannot be read is no error: the relay then knows less about the server, and refuses more.
	controlPath := filepath.Join(filepath.Dir(dir), "global", "pg_control")
	if control, err := os.ReadFile(controlPath); err == nil && len(control) >= 8 {
		r.SystemID = protocol.SystemID(binary.NativeEndian.Uint64(control))
	}
	name, err := protocol.ParseWALFile(r.File)
	if err != nil || name.Kind != protocol.SegmentFile || r.Whole || filepath.Base(path) == r.File {
		return r
	}
	if local, err := os.Open(filepath.Join(dir, r.File)); err == nil {
		defer func() { _ = local.Close() }()
		r.LocalEnd = walrec.Extent(local, name)
	}
	return r
}

// ErrNoWALFile says that the relay works, but that the file does not exist or the server has it already.
var ErrNoWALFile = errors.New("the spool does not have the file")
