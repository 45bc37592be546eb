package queue

import (
	"context"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Gap returns what the source lacks for a consumer at pos. If it lacks nothing, the gap only names the stretch.
func (s *Source) Gap(pos protocol.LSN) feedback.Gap {
	gap := feedback.Gap{Stretch: s.stretch()}
	if lacks := s.mismatch.Missing(); len(lacks) > 0 {
		gap.Cause = fmt.Sprintf("its consumer asks for other publications or options, and %s may lack %s",
			s.backlog(pos), strings.Join(lacks, ", and ")) + s.reservations(0)
	}
	return gap
}

// reservations returns a clause that lists all that may be wrong in the source's items. The clause is empty if the
// gap's cause has already named that many reservations.
func (s *Source) reservations(named int) string {
	all := s.mismatch.Reservations()
	if len(all) <= named {
		return ""
	}
	return "; it may also have " + strings.Join(all, ", and ")
}

// backlog names the source's range from a position on. Only a salvaged feed has another key and no end.
func (s *Source) backlog(from protocol.LSN) string {
	until := s.Until
	if s.salvage != nil {
		until = min(until, s.salvage.Until)
	}
	return fmt.Sprintf("the backlog from %s to %s", from, until)
}

func (s *Source) stretch() feedback.Stretch {
	digest := fnv.New64a()
	_, _ = fmt.Fprintf(digest, "%#v", s.Wants) // A map is printed in order.
	return feedback.Stretch{Key: digest.Sum64(), Until: s.Until}
}

// Gap reports whether a direct slot might send the item that Head has found otherwise than the source has it.
// If that is possible for any item of the source, it reads the item, and leaves it unread for this reader.
func (r *Reader) Gap(ctx context.Context, head Head, keepAlive KeepAlive) (feedback.Gap, error) {
	s := r.source
	if !s.mismatch.MayDoubt(head.First) {
		return feedback.Gap{}, nil
	}
	var (
		tables []protocol.QualifiedName
		doubt  string
		seen   = map[*table]bool{}
	)
	walk := changeWalk{reader: r.Fork(), keepAlive: keepAlive}
	// Unwanted changes count too, since a direct slot might have sent them.
	err := walk.run(ctx, feedback.Skip{}, func(c *Change, t *table) error {
		if c.Op == protocol.OpMessage || seen[t] {
			return nil
		}
		var types []uint32
		if c.Op != protocol.OpTruncate {
			columns, err := t.parseColumns()
			if err != nil {
				return err
			}
			for _, column := range columns {
				types = append(types, column.Type)
			}
			seen[t] = true
		}
		found := s.mismatch.Doubt(c.Relation, types, head.First)
		if found != "" && (doubt == "" || doubt == found) && !slices.Contains(tables, t.name) {
			doubt, tables = found, append(tables, t.name)
		}
		return nil
	})
	if err != nil || doubt == "" {
		return feedback.Gap{}, err
	}
	return feedback.Gap{Stretch: s.stretch(), OfItem: true, Cause: fmt.Sprintf(
		"its consumer asks for other publications or options, and in %s the changes to %s %s",
		s.backlog(head.Position), feedback.NameTables(tables), doubt) + s.reservations(1)}, nil
}
