package protocol

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// TimelineID numbers a timeline. Zero means "none".
type TimelineID uint32

// HistoryFileName returns PostgreSQL's name for the timeline's history file.
func (t TimelineID) HistoryFileName() string { return fmt.Sprintf("%08X.history", uint32(t)) }

// Timeline is one step of a History.
type Timeline struct {
	ID TimelineID `json:"id"`
	// Begin is where the timeline left its parent; zero for the first.
	Begin LSN `json:"begin"`
}

// History lists a timeline's ancestors, oldest first, and then the timeline itself. It is never empty, and IDs
// increase. Begin need not increase: recovery to a past point forks before an earlier fork.
type History []Timeline

// ParseHistory reads the history file of the timeline tip. Empty content means
// that the timeline has no parent.
func ParseHistory(tip TimelineID, content []byte) (History, error) {
	var (
		history History
		begin   LSN
		last    TimelineID
	)
	for line := range strings.Lines(string(content)) {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0][0] == '#' {
			continue
		}
		id, err := strconv.ParseUint(fields[0], 10, 32)
		if err != nil || len(fields) < 2 {
			return nil, fmt.Errorf("syntax error in %s: %q", tip.HistoryFileName(), line)
		}
		end, err := ParseLSN(fields[1])
		if err != nil {
			return nil, fmt.Errorf("syntax error in %s: %w", tip.HistoryFileName(), err)
		}
		if TimelineID(id) <= last {
			return nil, fmt.Errorf("timelines in %s do not increase", tip.HistoryFileName())
		}
		last = TimelineID(id)
		history, begin = append(history, Timeline{ID: last, Begin: begin}), end
	}
	if tip <= last {
		return nil, fmt.Errorf("timeline %d is not newer than the timelines in its history", tip)
	}
	return append(history, Timeline{ID: tip, Begin: begin}), nil
}

// Tip returns the newest timeline.
func (h History) Tip() TimelineID { return h[len(h)-1].ID }

// At returns the timeline that wrote, or will write, the byte at l.
func (h History) At(l LSN) TimelineID {
	i := len(h) - 1
	for i > 0 && h[i].Begin > l {
		i--
	}
	return h[i].ID
}

// Find returns the timeline with an ID, and the next timeline, whose Begin is where the former ends. For the tip, next
// has ID zero and begins at MaxLSN.
func (h History) Find(id TimelineID) (timeline, next Timeline, found bool) {
	i := slices.IndexFunc(h, func(t Timeline) bool { return t.ID == id })
	if i < 0 {
		return Timeline{}, Timeline{}, false
	}
	next = Timeline{Begin: MaxLSN}
	for _, later := range h[i+1:] {
		if later.Begin < next.Begin {
			next = later
		}
	}
	return h[i], next, true
}

// Fork returns the first position at which the WAL of two histories may differ:
// MaxLSN if they are equal, zero if they have nothing in common.
func (h History) Fork(other History) LSN {
	common := 0
	for common < min(len(h), len(other)) && h[common] == other[common] {
		common++
	}
	fork := MaxLSN
	for _, rest := range []History{h[common:], other[common:]} {
		for _, t := range rest {
			fork = min(fork, t.Begin)
		}
	}
	return fork
}
