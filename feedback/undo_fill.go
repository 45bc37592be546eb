package feedback

import (
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// Fill is what a subscriber's catalog shows of the values that ADD COLUMN gave a column in the rows that were there.
// Those are not replicated, so one migration leaves other values on each server if its default is now(), say.
type Fill struct {
	// Missing has the values that stand for the column in the rows that are older than it.
	Missing []string
	// Bare says that the column has no such value, and may be younger than its table.
	Bare bool
	// Varies says that the column's default is not a constant.
	Varies bool
	// Rewrites are the transactions that may have written a volatile default into every row.
	Rewrites []string
}

// FillRule says what to make of a column's values on the subscriber. The zero rule trusts them all.
type FillRule struct {
	rewrites []string
	// own has the values that the subscriber has made up. exchange is what the primary has in their place, if known.
	own      []string
	exchange *string
	// doubtsNull says that a NULL may be the subscriber's own.
	doubtsNull bool
}

// Rule compares a fill with the primary's column. A key is trusted after a rewrite, since the stream finds rows by it.
func (f Fill) Rule(primary protocol.ColumnFacts, isKey bool) FillRule {
	rule := FillRule{doubtsNull: f.Bare && len(primary.Missing) > 0}
	if !isKey {
		rule.rewrites = f.Rewrites
	}
	// A rewrite of the primary's table makes it forget its values. A constant is then taken to have been the same.
	if len(primary.Missing) > 0 || f.Varies {
		rule.own = slices.DeleteFunc(slices.Clone(f.Missing), func(v string) bool {
			return slices.Contains(primary.Missing, v)
		})
	}
	// No row has the very microsecond of the subscriber's migration for another reason.
	if f.Varies && len(primary.Missing) == 1 && isExactTimestamp(primary.TypeSQL) {
		rule.exchange = &primary.Missing[0]
	}
	return rule
}

func isExactTimestamp(typeSQL string) bool {
	name := strings.Replace(typeSQL, "(6)", "", 1)
	return name == "timestamp with time zone" || name == "timestamp without time zone"
}

// Primary returns the value that the primary had where the subscriber has one, in a row that the transaction xmin wrote
// there. It reports false if that is not known. NULL is nil.
func (r FillRule) Primary(value *string, xmin string) (_ *string, known bool) {
	switch {
	case slices.Contains(r.rewrites, xmin):
		return nil, false
	case value == nil:
		return nil, !r.doubtsNull
	case slices.Contains(r.own, *value):
		return r.exchange, r.exchange != nil
	}
	return value, true
}
