package catalog

import "github.com/walrelay/walrelay/feedback"

var rulesKey = recordKey{kind: kindRules}

// Rules returns the rules that the catalog was last served under. They are zero before the first start.
func (c *Catalog) Rules() (feedback.Rulebook, error) {
	return getRecord[feedback.Rulebook](c, rulesKey)
}

// PutRules replaces them.
func (c *Catalog) PutRules(r feedback.Rulebook) error { return putRecord(c, rulesKey, r) }
