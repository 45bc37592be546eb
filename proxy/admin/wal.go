package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/adminsock"
)

// WALRequest asks for a file as a WAL archive would have it.
type WALRequest struct {
	// File is the name of a segment or of a timeline history file.
	File string `json:"file"`
	// Whole has a segment that is not full count as missing. Otherwise it is padded with zeros.
	Whole bool `json:"whole,omitzero"`
}

// ErrNoWALFile says that the relay is in order, and does not have the file.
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
