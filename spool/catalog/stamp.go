package catalog

import "github.com/walrelay/walrelay/feedback"

var (
	stampKey    = recordKey{kind: kindStamp}
	ancestryKey = recordKey{kind: kindAncestry}
)

// Stamp returns the stamp of the last write to mirrored records. A mirror copies the stamp with the records.
func (c *Catalog) Stamp() (feedback.Stamp, error) { return getRecord[feedback.Stamp](c, stampKey) }

// BeginRun has all later writes to mirrored records stamped as those of a new run of a first relay
// of that generation. It returns the ancestry of the earlier runs. Nothing else may be writing.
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
