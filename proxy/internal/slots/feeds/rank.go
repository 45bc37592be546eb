package feeds

import "cmp"

// ByDrawbacks orders shares of the same publications by how well each can stand in for one with other options.
// Among equals, the one that reaches back further comes first.
func ByDrawbacks(a, b *Share) int {
	return cmp.Or(cmp.Compare(drawbacks(a), drawbacks(b)), cmp.Compare(a.Cover().Start, b.Cover().Start))
}

// drawbacks has a bit for each thing that could keep a feed from standing in. The worst is the highest.
func drawbacks(f *Share) (rank int) {
	key := f.Key()
	for _, has := range []bool{
		!f.Healthy(), f.Record().Parked, key.NoOrigin, key.Binary, key.TwoPhaseAt != 0, !key.Messages,
	} {
		rank <<= 1
		if has {
			rank++
		}
	}
	return rank
}
