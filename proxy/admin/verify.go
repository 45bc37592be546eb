package admin

import (
	"context"

	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

// Verification is the outcome of reading the whole spool.
type Verification struct {
	OK           bool     `json:"ok"`
	CheckedBytes uint64   `json:"checked_bytes"`
	Damage       []Damage `json:"damage"`
	// Faults describe damage to the catalog, and to the files that say where the data is.
	Faults []string `json:"faults"`
}

// VerifyProgress says how many of the spool's bytes on disk have been read.
type VerifyProgress struct {
	DoneBytes  uint64 `json:"done_bytes"`
	TotalBytes uint64 `json:"total_bytes"`
}

// Part names what is damaged: the WAL or a feed.
func (d Damage) Part() string {
	if d.Feed == "" {
		return "WAL"
	}
	return "feed " + string(d.Feed)
}

// Verify has the relay read its whole spool, and then repair what it can.
func (c *Client) Verify(ctx context.Context, progress func(VerifyProgress)) (Verification, error) {
	return withProgress[Verification](ctx, c, adminsock.VerifyPath, "", adminsock.None{}, progress)
}
