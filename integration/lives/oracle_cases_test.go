package lives

import (
	"slices"
	"testing"
)

// scripted returns a history whose subscriptions begin on the publication a, which has t1 whole.
// The publication b has the even rows of t1, and all of t2. Each edit adds a step, by changing a copy of the
// state before it.
func scripted(edits ...func(*step)) *history {
	first := state{enabled: true, publications: publicationSet{true}}
	first.catalog[0] = publication{exists: true, actions: allActions, members: [tableCount]member{1: {in: true}}}
	first.catalog[1] = publication{
		exists: true, actions: allActions, members: [tableCount]member{1: {in: true, filter: evenRows}, 2: {in: true}},
	}
	first.tables[1].in = true
	h := &history{steps: []step{{after: first, renews: true}}}
	for _, edit := range append(edits, func(s *step) { s.compares, s.renews = true, true }) {
		next := step{after: h.steps[len(h.steps)-1].after}
		edit(&next)
		h.steps = append(h.steps, next)
	}
	return h
}

func TestOracleLeavesOutOnlyWhatTimingDecides(t *testing.T) {
	whole, absent := fate{arrives: true, follows: allActions}, fate{}
	disable := func(s *step) { s.after.enabled = false }
	enable := func(s *step) { s.after.enabled = true }
	setB := func(s *step) { s.after.publications = publicationSet{false, true} }
	addB := func(copyData bool) func(*step) {
		return func(s *step) {
			s.after.publications[1], s.after.tables[2] = true, subscribed{in: true, since: 1, copied: copyData}
		}
	}
	keepTruncate := func(s *step) { s.after.catalog[0].actions.truncate = false }
	truncate := func(s *step) { s.rewrites[1] = true }

	for _, c := range []struct {
		name    string
		history *history
		row     birth
		want    []fate
	}{
		{"a copy has the rows from before it", scripted(addB(true)), birth{table: 2, epoch: after(0)}, []fate{whole}},
		{"a copy joins up with the stream", scripted(addB(true)), birth{table: 2, epoch: after(1)}, []fate{whole}},
		{"without a copy the old worker may pass a row", scripted(addB(false)),
			birth{table: 2, epoch: after(1)}, []fate{whole, absent}},
		{"either filter may meet a running backlog", scripted(setB),
			birth{table: 1, id: 1, epoch: after(0)}, []fate{whole, absent}},
		{"both filters pass an even row", scripted(setB), birth{table: 1, id: 2, epoch: after(0)}, []fate{whole}},
		{"only the new filter meets a disabled backlog", scripted(disable, setB, enable),
			birth{table: 1, id: 1, epoch: after(1)}, []fate{absent}},
		{"a publication counts as it was at the write", scripted(disable, keepTruncate, enable),
			birth{table: 1, epoch: after(1)}, []fate{whole}},
		{"a later TRUNCATE has a fate of its own", scripted(keepTruncate, truncate), birth{table: 1, epoch: after(0)},
			[]fate{whole, {arrives: true, follows: actions{update: true, delete: true}}}},
	} {
		got := c.history.outlook(c.row, len(c.history.steps)-1).fates
		if len(got) != len(c.want) || slices.ContainsFunc(c.want, func(f fate) bool { return !slices.Contains(got, f) }) {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}

func TestJudgeFindsEachKindOfFault(t *testing.T) {
	whole := outlook{fates: []fate{{arrives: true, follows: allActions}}, formats: []format{{}}}
	twoFormats := outlook{fates: whole.fates, formats: []format{{}, {timeZone: "Asia/Tokyo"}}}
	good := row{present: true, version: "1", hidden: "(hidden,)", shown: "2026-04-03"}
	old, misread := good, good
	old.version, misread.shown = "0", "2026-03-04"

	for i, c := range []struct {
		outlook outlook
		copies  witnesses
		asText  bool
		want    finding
	}{
		{whole, witnesses{good, good, good}, true, agreed},
		{whole, witnesses{good, good, row{}}, true, missing},
		{whole, witnesses{row{}, row{}, good}, true, surplus},
		{whole, witnesses{good, good, old}, true, different},
		{whole, witnesses{good, good, misread}, true, misformatted},
		{twoFormats, witnesses{good, good, misread}, true, agreed},
		{twoFormats, witnesses{good, good, misread}, false, misformatted},
		{whole, witnesses{good, row{}, row{}}, true, unforeseen},
		{outlook{fates: []fate{{}, whole.fates[0]}}, witnesses{good, good, row{}}, true, undetermined},
	} {
		if got := judge(c.outlook, c.copies, c.asText); got != c.want {
			t.Errorf("case %d: got %q, want %q", i, got, c.want)
		}
	}
}

func TestSeedDecidesTheSteps(t *testing.T) {
	for version := 14; version <= 18; version++ {
		for seed := range uint64(200) {
			a, b := generate(seed, version), generate(seed, version)
			if first, second := a.describe(len(a.steps)-1), b.describe(len(b.steps)-1); first != second {
				t.Fatalf("PostgreSQL %d:\n%s\nand then\n%s", version, first, second)
			}
		}
	}
}
