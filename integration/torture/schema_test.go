//go:build torture

package torture

import (
	"encoding/json"

	"github.com/walrelay/walrelay/proxy/admin"
)

// checkSchemaMarks checks that no fault has made a schema change of a description that was only sent again.
// The workload alters no table but wide.
func (c *cluster) checkSchemaMarks() {
	for _, slot := range []string{"live", "delayed"} {
		var marked []admin.Transaction
		c.await(func() error {
			result := c.first().Try("queue", "list", slot, "--applied", "--op", "schema", "--json")
			return unless(json.Unmarshal([]byte(result.Stdout), &marked) == nil, "queue list %s: %+v", slot, result)
		})
		for _, t := range marked {
			onlyWide := len(t.SchemaChanges) == 1 && t.SchemaChanges[0].Name == "wide"
			c.require(onlyWide, sameStream, "%s has a schema change of %v at %s", slot, t.SchemaChanges, t.CommitLSN)
		}
	}
}
