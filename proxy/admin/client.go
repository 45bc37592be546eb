// Package admin is the client of a running relay's commands, and the types of their
// JSON. It reaches the relay by a Unix socket in the data directory, so it takes the
// rights of that directory's owner.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"syscall"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/adminsock"
)

// Client talks to the relay of one data directory. A refusal by the relay is a *protocol.Error.
type Client struct {
	dataDir string
	http    http.Client
}

// NewClient does not connect yet.
func NewClient(dataDir string) *Client {
	return &Client{dataDir: dataDir, http: http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return adminsock.Dial(ctx, dataDir) },
	}}}
}

// Status returns a snapshot of the relay.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, adminsock.StatusPath, "")
}

// CreateSlot makes a permanent physical slot that reserves WAL from the spool's end on.
func (c *Client) CreateSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.CreateSlotPath, name)
}

// DropSlot drops an inactive slot, and returns it as it was.
func (c *Client) DropSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.DropSlotPath, name)
}

// ReleaseSlot begins to put a slot back on the upstream. Call it again until the
// slot's state is Released; the relay carries on either way.
func (c *Client) ReleaseSlot(ctx context.Context, name protocol.SlotName) (Slot, error) {
	return call[Slot](ctx, c, adminsock.ReleaseSlotPath, name)
}

// DropFeed drops a feed that no slot needs, and returns it as it was.
func (c *Client) DropFeed(ctx context.Context, name protocol.SlotName) (Feed, error) {
	return call[Feed](ctx, c, adminsock.DropFeedPath, name)
}

func call[T Status | Slot | Feed](ctx context.Context, c *Client, path string, name protocol.SlotName) (result T, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://walrelay"+path, strings.NewReader(string(name)))
	if err != nil {
		return result, err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return result, c.unreachable(err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusOK {
		err = json.NewDecoder(response.Body).Decode(&result)
		return result, err
	}
	var refusal protocol.Error
	if err := json.NewDecoder(response.Body).Decode(&refusal); err != nil {
		return result, fmt.Errorf("the relay answered %s; is it another release?", response.Status)
	}
	return result, &refusal
}

func (c *Client) unreachable(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return protocol.Errorf(protocol.ConnectionFailure, "no relay is running in %q", c.dataDir).
			WithHint("Check --data-dir, or start the relay with walrelay run.")
	case errors.Is(err, fs.ErrPermission):
		return protocol.Errorf(protocol.InsufficientPrivilege, "permission denied for the data directory %q", c.dataDir).
			WithHint("Run this as the user that runs the relay.")
	}
	return fmt.Errorf("ask the relay in %q: %w", c.dataDir, errors.Unwrap(err))
}
