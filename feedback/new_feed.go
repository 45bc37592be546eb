package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// UsefulStarts returns, in order, the positions at which a slot's feed for a new key might as well start. The first
// is the slot's own. The others are such as the snapshots of its consumer's table copies: short of the whole
// backlog, it is enough to have all that follows one of those.
func UsefulStarts(slot protocol.LSN, others []protocol.LSN) []protocol.LSN {
	starts := []protocol.LSN{slot}
	for _, pos := range others {
		starts = append(starts, max(pos, slot))
	}
	slices.Sort(starts)
	return slices.Compact(starts)
}

// DecodesAnywhere reports whether the age of the wanted publications cannot matter, on a server of that version.
// A healthy feed has tried those that it has. PostgreSQL 18 goes without a publication until its creation, which
// loses nothing unless that publication stands in for one that is dropped.
func (r Republishing) DecodesAnywhere(majorVersion int) bool {
	added, dropped := without(r.Wants, r.Has), without(r.Has, r.Wants)
	return len(added) == 0 || len(dropped) == 0 && majorVersion >= 18
}

// MustExist returns the wanted publications that a change of key is refused without, on a server of that version.
// PostgreSQL 18 only warns of a missing one. But if that stands in for one that is dropped, its name may be mistyped,
// and the consumer would confirm its backlog unseen.
func (r Republishing) MustExist(majorVersion int) []string {
	switch {
	case majorVersion < 18:
		return r.Wants
	case len(without(r.Has, r.Wants)) == 0:
		return nil
	}
	return without(r.Wants, r.Has)
}

// ExistedAt reports whether all the wanted publications are known to be older than a position.
func (r Republishing) ExistedAt(pos protocol.LSN) bool {
	return !slices.ContainsFunc(r.Wants, func(name string) bool {
		return r.Census.Since(name) > pos && !r.Census.EndedBy(r.Today[name].Altered, pos)
	})
}
