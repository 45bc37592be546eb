package protocol

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Snapshot says which transactions had ended at one moment.
type Snapshot struct {
	// All before Xmin had ended, and none from Xmax on. Of those between, Running had not.
	Xmin    FullXID   `json:"xmin"`
	Xmax    FullXID   `json:"xmax"`
	Running []FullXID `json:"running,omitempty"`
}

// ParseSnapshot reads the text of a pg_snapshot.
func ParseSnapshot(text string) (Snapshot, error) {
	var xids []FullXID
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ':' || r == ',' }) {
		xid, err := strconv.ParseUint(field, 10, 64)
		if err != nil {
			return Snapshot{}, fmt.Errorf("invalid snapshot %q", text)
		}
		xids = append(xids, FullXID(xid))
	}
	if len(xids) < 2 {
		return Snapshot{}, fmt.Errorf("invalid snapshot %q", text)
	}
	return Snapshot{Xmin: xids[0], Xmax: xids[1], Running: xids[2:]}, nil
}

// Ended reports whether a top-level transaction, which is less than half an epoch away, had ended.
func (s Snapshot) Ended(xid XID) bool {
	full := s.Xmax.Widen(xid)
	return full < s.Xmax && !slices.Contains(s.Running, full)
}
