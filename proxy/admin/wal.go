package admin

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

// WALRequest asks for a file as a WAL archive would have it.
type WALRequest struct {
	// File is the name of a segment or of a timeline history file.
	File string `json:"file"`
	// Whole has a segment that is not full count as missing. Otherwise it is padded with zeros.
	Whole bool `json:"whole,omitzero"`
	// AllowIncomplete has a gap, or the end of a spool that lacks WAL, pass for the end of the WAL.
	AllowIncomplete bool `json:"allow_incomplete,omitzero"`
	// SystemID is that of the server that asks, and LocalEnd the end of the WAL in its own copy of the segment. Either may be zero.
	SystemID protocol.SystemID `json:"system_id,omitzero"`
	LocalEnd protocol.LSN      `json:"local_end,omitzero"`
}

// For adds what can be seen of the server that is to get the file at path, if that is in a pg_wal.
func (r WALRequest) For(path string) WALRequest {
	dir := filepath.Dir(path)
	if filepath.Base(dir) != "pg_wal" {
		return r
	}
	// Without these files the relay only has less to go by, and refuses more.
	if control, err := os.ReadFile(filepath.Join(filepath.Dir(dir), "global", "pg_control")); err == nil && len(control) >= 8 {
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

// ErrNoWALFile says that the relay is in order, and that the file does not exist or the server has it already.
var ErrNoWALFile = errors.New("the spool does not have the file")

// FetchWAL opens a file of the spool. The result gives io.EOF only after all of it.
func (c *Client) FetchWAL(ctx context.Context, request WALRequest) (io.ReadCloser, error) {
	response, err := post(ctx, c, adminsock.FetchWALPath, "", request) //nolint:bodyclose // The caller closes it.
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		return nil, ErrNoWALFile
	}
	if err != nil {
		return nil, err
	}
	return download{response}, nil
}

type download struct{ response *http.Response }

func (d download) Close() error { return d.response.Body.Close() }

func (d download) Read(buf []byte) (int, error) {
	n, err := d.response.Body.Read(buf)
	if err == nil {
		return n, nil
	}
	if !errors.Is(err, io.EOF) {
		return n, fmt.Errorf("the relay's answer was cut short: %w", err)
	}
	text := d.response.Trailer.Get(adminsock.ErrorTrailer)
	if text == "" {
		return n, io.EOF
	}
	var failure protocol.Error
	if err := json.Unmarshal([]byte(text), &failure); err != nil {
		return n, fmt.Errorf("the relay's answer was cut short: %s", text)
	}
	return n, &failure
}
