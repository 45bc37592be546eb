package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestASuccessorKeepsWhatItsOwnRulesLack(t *testing.T) {
	big, all := Match{MinRows: 1000}, Match{MinRows: 1}
	rule := func(name string, delay time.Duration, holds ...Match) Rule {
		return Rule{Name: name, Policy: Policy{Delay: delay, Hold: holds}}
	}
	first, successor := Role{Lineage: 7}, Role{Lineage: 7, Generation: 1}
	slots := []protocol.SlotName{"late", "live"}
	before := Rulebook{}.Started(first, []Rule{rule("la*", time.Hour, big)}, slots)
	promoted := before.Started(successor, nil, slots)
	unrelated := []Rule{rule("other", time.Minute)}
	promote := func(own ...Rule) Rulebook { return before.Started(successor, own, slots) }
	recovered := Rulebook{Kept: map[protocol.SlotName]Rule{"late": rule("late", time.Hour)}}

	for what, c := range map[string]struct {
		rules Rulebook
		want  Rule
		kept  int
	}{
		"removed by a reload":       {before.Reloaded(nil), Rule{}, 0},
		"shortened by a restart":    {before.Started(first, []Rule{rule("la*", 1)}, slots), rule("la*", 1), 0},
		"a successor without it":    {promoted, rule("la*", time.Hour, big), 1},
		"with a shorter delay":      {promote(rule("late", 1, big)), rule("la*", time.Hour, big), 1},
		"with other holds":          {promote(rule("la*", 2*time.Hour, all)), rule("la*", 2*time.Hour, all, big), 1},
		"with a rule before it":     {promote(rule("l*", 0), before.Own[0]), rule("la*", time.Hour, big), 1},
		"with a stricter rule":      {promote(rule("late", 2*time.Hour, all, big)), rule("late", 2*time.Hour, all, big), 0},
		"a reload of other rules":   {promoted.Reloaded(unrelated), rule("la*", time.Hour, big), 1},
		"a restart of a successor":  {promoted.Started(successor, unrelated, slots), rule("la*", time.Hour, big), 1},
		"a second promotion":        {promoted.Started(Role{Lineage: 7, Generation: 2}, nil, slots), before.Own[0], 1},
		"the slot's rule is edited": {promoted.Reloaded([]Rule{rule("late", 0)}), rule("late", 0), 0},
		"the slot is gone":          {promoted.Started(successor, nil, slots[1:]), Rule{}, 0},
		"a recovered relay":         {recovered.Started(Role{Lineage: 9}, nil, slots), rule("late", time.Hour), 1},
	} {
		if got := c.rules.For("late"); !got.Equal(c.want) || len(c.rules.Kept) != c.kept {
			t.Errorf("%s: the slot has %+v, and kept are %+v; want %+v and %d", what, got, c.rules.Kept, c.want, c.kept)
		}
		if got := c.rules.For("live").Policy; !got.Equal(Policy{}) {
			t.Errorf("%s: the other slot has %+v", what, got)
		}
	}
}
