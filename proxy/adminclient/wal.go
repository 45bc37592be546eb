package adminclient

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

// FetchWAL opens a WAL file of the spool. The reader returns io.EOF only if the whole file has arrived.
func (c *Client) FetchWAL(ctx context.Context, request admin.WALRequest) (io.ReadCloser, error) {
	response, err := post(ctx, c, adminsock.FetchWALPath, "", request) //nolint:bodyclose // The caller closes it.
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		return nil, admin.ErrNoWALFile
	}
	if err != nil {
		return nil, err
	}
	return download{response}, nil
}

// download reads a file from a response, and turns a failure in the response's trailer into an error.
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
