// Package adminclient runs the commands of a running relay. It reaches the relay by a Unix socket in the data
// directory, so it takes the rights of that directory's owner.
package adminclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net"
	"net/http"
	"os"
	"syscall"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

// Client talks to the relay of one data directory. A refusal by the relay is a *protocol.Error.
type Client struct {
	// Reason goes into the audit log with each change.
	Reason string

	dataDir string
	http    http.Client
}

// New returns a client of the relay in a data directory. It does not connect: each command makes its own
// connection.
func New(dataDir string) *Client {
	return &Client{dataDir: dataDir, http: http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return adminsock.Dial(ctx, dataDir)
		},
	}}}
}

// post sends a command, and returns the response for the caller to read and close. It returns a refusal by the relay as
// an error.
func post[Args any](
	ctx context.Context, c *Client, path string, name protocol.SlotName, args Args,
) (*http.Response, error) {
	command := adminsock.Request[Args]{Name: name, Args: args, Reason: c.Reason, SudoUser: os.Getenv("SUDO_USER")}
	body, err := json.Marshal(command)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://walrelay"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, awayError{c.unreachable(err)}
	}
	if response.StatusCode == http.StatusOK {
		return response, nil
	}
	defer func() { _ = response.Body.Close() }()
	var refusal protocol.Error
	if err := json.NewDecoder(response.Body).Decode(&refusal); err != nil {
		return nil, fmt.Errorf("the relay answered %s; is it another release?", response.Status)
	}
	return nil, &refusal
}

// call runs a command that answers with one result.
func call[Result, Args any](
	ctx context.Context, c *Client, path string, name protocol.SlotName, args Args,
) (result Result, err error) {
	response, err := post(ctx, c, path, name, args)
	if err != nil {
		return result, err
	}
	defer func() { _ = response.Body.Close() }()
	err = json.NewDecoder(response.Body).Decode(&result)
	return result, err
}

// stream runs a command that answers with any number of items. An error ends the sequence.
func stream[Item, Args any](
	ctx context.Context, c *Client, path string, name protocol.SlotName, args Args,
) iter.Seq2[Item, error] {
	return func(yield func(Item, error) bool) {
		var none Item
		response, err := post(ctx, c, path, name, args)
		if err != nil {
			yield(none, err)
			return
		}
		defer func() { _ = response.Body.Close() }()
		for decoder := json.NewDecoder(response.Body); ; {
			var line adminsock.Line[Item]
			err := decoder.Decode(&line)
			switch {
			case err != nil:
				yield(none, awayError{fmt.Errorf("the relay's answer was cut short: %w", err)})
			case line.Error != nil:
				yield(none, line.Error)
			case line.Item != nil:
				more := yield(*line.Item, nil)
				if more {
					continue
				}
			}
			return
		}
	}
}

// withProgress runs a command that reports its progress before its result.
func withProgress[Result, Progress, Args any](
	ctx context.Context, c *Client, path string, name protocol.SlotName, args Args, progress func(Progress),
) (none Result, _ error) {
	for step, err := range stream[adminsock.Step[Progress, Result]](ctx, c, path, name, args) {
		switch {
		case err != nil:
			return none, err
		case step.Result != nil:
			return *step.Result, nil
		}
		progress(step.Progress)
	}
	return none, errors.New("the relay gave no result")
}

// unreachable explains why a request did not reach the relay.
func (c *Client) unreachable(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return protocol.Errorf(protocol.ConnectionFailure, "no relay is running in %q", c.dataDir).
			WithHint("Check --data-dir, or start the relay with walrelay run. " +
				"If it is starting, its log says what it waits for.")
	case errors.Is(err, fs.ErrPermission):
		return protocol.Errorf(protocol.InsufficientPrivilege, "permission denied for the data directory %q", c.dataDir).
			WithHint("Run this as the user that runs the relay.")
	}
	return fmt.Errorf("ask the relay in %q: %w", c.dataDir, errors.Unwrap(err))
}

// awayError says that the relay has not answered.
type awayError struct{ error }

func (e awayError) Unwrap() error { return e.error }

// RelayAway reports whether a command has failed because the relay is not running, or has stopped meanwhile.
func RelayAway(err error) bool {
	_, away := errors.AsType[awayError](err)
	return away || protocol.CodeOf(err) == protocol.AdminShutdown
}
