package feedback

import "slices"

// maxAncestry is how many of a relay's earlier runs are remembered.
const maxAncestry = 256

// Stamp names one state of a first relay's catalog, across restarts. The zero Stamp names none.
type Stamp struct {
	// Generation is that of the relay which wrote the state.
	Generation uint32 `json:"generation,omitzero"`
	// Epoch counts the runs of the relay that have written to the catalog. Run is a random number, and so tells apart two
	// runs that started from copies of one directory.
	Epoch uint64 `json:"epoch"`
	Run   uint64 `json:"run"`
	// Writes counts the run's writes.
	Writes uint64 `json:"writes"`
}

// Ancestry has the last stamp of each run that led to a catalog's state, oldest first. It is immutable.
type Ancestry []Stamp

// With returns the ancestry of a catalog whose latest write has the stamp latest.
func (a Ancestry) With(latest Stamp) Ancestry {
	if latest == (Stamp{}) {
		return a
	}
	a = slices.DeleteFunc(slices.Clone(a), func(s Stamp) bool { return s.Run == latest.Run })
	return append(a[max(0, len(a)+1-maxAncestry):], latest)
}

// Lacks reports whether a mirror's copy has writes that never led to this catalog, whose relay is
// of the given generation. If so, the relay runs on an older copy of its directory.
//
// A copy from an earlier generation does not count: the operator has chosen its successor. Nor does a copy
// that is older than all remembered runs.
func (a Ancestry) Lacks(copied Stamp, generation uint32) bool {
	if copied == (Stamp{}) || copied.Generation < generation || len(a) == maxAncestry && copied.Epoch < a[0].Epoch {
		return false
	}
	return !slices.ContainsFunc(a, func(s Stamp) bool { return s.Run == copied.Run && s.Writes >= copied.Writes })
}
