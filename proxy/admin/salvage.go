package admin

import (
	"path/filepath"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// SalvageRequest says which changes to decode from the past. Its paths are absolute, and the relay reads them.
type SalvageRequest struct {
	// Backup is a plain base backup that had ended by From.
	Backup       string   `json:"backup"`
	Database     string   `json:"database"`
	Publications []string `json:"publications"`
	From         Point    `json:"from"`
	// To is zero to go on into the live feed.
	To Point `json:"to,omitzero"`
	// PastCleanup goes on after the primary has removed catalog rows that decoding may need. PostgreSQL would invalidate
	// the slot there; the salvage lists the affected transactions as doubtful.
	PastCleanup bool `json:"past_cleanup,omitzero"`

	// WALDir has the segments from before the spool's start. BinDir, ScratchDir and Role have defaults.
	WALDir     string `json:"wal_dir,omitzero"`
	BinDir     string `json:"bin_dir,omitzero"`
	ScratchDir string `json:"scratch_dir,omitzero"`
	Role       string `json:"role,omitzero"`
}

// Validate refuses a request that lacks a required field, or has a relative path.
func (r SalvageRequest) Validate() error {
	if r.Backup == "" || r.Database == "" || len(r.Publications) == 0 || r.From == (Point{}) {
		return protocol.Errorf(protocol.InvalidParameterValue,
			"a salvage needs a backup, a database, a publication and a start")
	}
	for _, path := range []string{r.Backup, r.WALDir, r.BinDir, r.ScratchDir} {
		if path != "" && !filepath.IsAbs(path) {
			return protocol.Errorf(protocol.InvalidParameterValue, "the path %q is not absolute", path)
		}
	}
	return nil
}

// SalvagePhase is what a salvage is doing.
type SalvagePhase string

// The phases, in order.
const (
	Surveying SalvagePhase = "surveying the WAL"
	Copying   SalvagePhase = "copying the backup"
	Replaying SalvagePhase = "replaying"
	Decoding  SalvagePhase = "decoding"
)

// SalvageProgress says how far a salvage is within a phase. TotalBytes is zero if it is not known.
type SalvageProgress struct {
	Phase      SalvagePhase `json:"phase"`
	DoneBytes  uint64       `json:"done_bytes"`
	TotalBytes uint64       `json:"total_bytes"`
}

// Salvage is the result of a salvage: a slot that has the transactions that committed in [StartLSN, EndLSN).
type Salvage struct {
	Slot         protocol.SlotName `json:"slot"`
	Feed         protocol.SlotName `json:"feed"`
	StartLSN     protocol.LSN      `json:"start_lsn"`
	EndLSN       protocol.LSN      `json:"end_lsn"`
	Transactions uint64            `json:"transactions"`
	// Joins is the live feed that the slot goes on with at EndLSN, if any.
	Joins    protocol.SlotName `json:"joins,omitzero"`
	Doubtful []Doubtful        `json:"doubtful"`
	// Problem says why the salvage stopped short, if it did.
	Problem *protocol.Error `json:"problem,omitempty"`
}

// Doubtful is a transaction that may have been decoded wrongly. The slot is held before it.
type Doubtful struct {
	XID        protocol.XID `json:"xid"`
	CommitLSN  protocol.LSN `json:"commit_lsn"`
	CommitTime time.Time    `json:"commit_time"`
}
