package queue

import (
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// Gap returns what the source lacks for a consumer at pos. If that is nothing, the gap only names the stretch.
func (s *Source) Gap(pos protocol.LSN) feedback.Gap {
	gap := feedback.Gap{Stretch: s.stretch()}
	if lacks := s.mismatch.Lacks; len(lacks) > 0 {
		gap.Cause = fmt.Sprintf("its consumer asks for other publications or options, and %s may lack %s",
			s.backlog(pos), strings.Join(lacks, ", and ")) + s.reservations(0)
	}
	return gap
}

// reservations returns the end of a cause: what else may be wrong in the source, if there is more than the cause has named.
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

// GapIn reads the item that Head has found, if a direct slot might send some items of this source
// otherwise, and says whether that is one. It calls tick now and then if the item is large.
func (s *Source) GapIn(head Head, reader *spool.FeedReader, view *spool.FeedView, tick func() error) (feedback.Gap, error) {
	if !s.mismatch.MayDoubt(head.First) {
		return feedback.Gap{}, nil
	}
	var (
		tables []protocol.QualifiedName
		doubt  string
		seen   = map[*Table]bool{}
	)
	// Changes that are left out count too.
	whole := *s
	whole.mismatch.Fit = nil
	w := walk{Source: &whole, reader: reader.Fork(), view: view, tick: tick, whole: true, tables: map[protocol.RelationID]*Table{},
		types: map[uint32]protocol.QualifiedName{}}
	w.visit = func(c Change) error {
		if c.Op == protocol.OpMessage || seen[c.Table] {
			return nil
		}
		var types []uint32
		if c.Op != protocol.OpTruncate {
			columns, err := protocol.ParseColumns(c.Table.definition)
			if err != nil {
				return err
			}
			for _, column := range columns {
				types = append(types, column.Type)
			}
			seen[c.Table] = true
		}
		found := s.mismatch.Doubt(c.Table.ID, types, head.First)
		if found != "" && (doubt == "" || doubt == found) && !slices.Contains(tables, c.Table.Name) {
			doubt, tables = found, append(tables, c.Table.Name)
		}
		return nil
	}
	if _, err := w.run(); err != nil || doubt == "" {
		return feedback.Gap{}, err
	}
	return feedback.Gap{Stretch: s.stretch(), OfItem: true, Cause: fmt.Sprintf(
		"its consumer asks for other publications or options, and in %s the changes to %s %s",
		s.backlog(head.Position), feedback.NameTables(tables), doubt) + s.reservations(1)}, nil
}
