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
	// Faults are those of the catalog, and of the files that say where the data is.
	Faults []string `json:"faults"`
}

// VerifyProgress counts bytes on disk.
type VerifyProgress struct {
	DoneBytes  uint64 `json:"done_bytes"`
	TotalBytes uint64 `json:"total_bytes"`
}

// Part names the log that is damaged.
func (d Damage) Part() string {
	if d.Feed == "" {
		return "WAL"
	}
	return "feed " + string(d.Feed)
}

// Verify has the relay read its whole spool, and then mend what it can.
func (c *Client) Verify(ctx context.Context, progress func(VerifyProgress)) (Verification, error) {
	return withProgress[Verification](ctx, c, adminsock.VerifyPath, "", adminsock.None{}, progress)
}
