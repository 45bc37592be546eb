package spool

import "github.com/walrelay/walrelay/feedback"

const (
	stampKey    = "stamp"
	ancestryKey = "ancestry"
)

// Stamp returns that of the last write to mirrored records, which a mirror copies with them.
func (c *Catalog) Stamp() (feedback.Stamp, error) { return getRecord[feedback.Stamp](c, stampKey) }

// BeginRun has all later writes to mirrored records stamped as those of a new run of a first relay
// of that generation. It returns the runs before it. Nothing else may be writing.
func (c *Catalog) BeginRun(generation uint32) (feedback.Ancestry, error) {
	ancestry, err := getRecord[feedback.Ancestry](c, ancestryKey)
	if err != nil {
		return nil, err
	}
	last, err := c.Stamp()
	if err != nil {
		return nil, err
	}
	ancestry = ancestry.With(last)
	if err := putRecord(c, ancestryKey, ancestry); err != nil {
		return nil, err
	}
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.journal.run = feedback.Stamp{Generation: generation, Epoch: last.Epoch + 1, Run: c.journal.version.Run}
	return ancestry, nil
}
