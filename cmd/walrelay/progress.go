package main

import (
	"fmt"
	"io"
	"time"
)

// progressMeter prints a line as each phase of a command begins, and then at most one line a second.
type progressMeter struct {
	out   io.Writer
	phase string
	last  time.Time
}

// show reports that done of total bytes are finished in a phase. A total of zero means that it is unknown.
func (m *progressMeter) show(phase string, done, total uint64) {
	if phase == m.phase && time.Since(m.last) < time.Second {
		return
	}
	m.phase, m.last = phase, time.Now()
	text := size(done)
	if total > 0 {
		text += fmt.Sprintf(" of %s (%d%%)", size(total), 100*min(done, total)/total)
	}
	_, _ = fmt.Fprintf(m.out, "%s: %s\n", harmless(phase), text)
}
