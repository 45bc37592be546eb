package catalog

import (
	"testing"

	"github.com/walrelay/walrelay/feedback"
)

// TestForwardedSlotsOfFormat1Load also shows that each slot is the same after it was stored again.
func TestForwardedSlotsOfFormat1Load(t *testing.T) {
	type meaning struct {
		phase    feedback.SlotPhase
		namesake feedback.Namesake
	}
	const logical = `"logical":{"database":"postgres","feed":1,"gate":7},`
	const hidden, exact = `"twin":{"hidden":true}`, `"twin":{"position":"0/64"}`
	inexact := feedback.Namesake{Inexact: true}
	c := memCatalog(t)
	for fields, want := range map[string]meaning{
		`"phase":"released",` + logical + hidden:    {phase: feedback.SlotForwarded},
		`"phase":"released",` + logical + exact:     {feedback.SlotReleased, feedback.Namesake{Position: 100}},
		`"phase":"released",` + hidden:              {feedback.SlotReleased, inexact},
		`"phase":"taking_over",` + logical + hidden: {feedback.SlotTakingOver, inexact},
	} {
		var list changeList
		list.put(recordKey{kind: kindSlot, name: "s"}, []byte(`{"name":"s",`+fields+`}`))
		must(t, c.commit(list))
		for range 2 {
			slots, err := c.Slots()
			must(t, err)
			if got := (meaning{slots[0].Phase, slots[0].Namesake}); got != want {
				t.Errorf("%s: loaded %+v, want %+v", fields, got, want)
			}
			must(t, c.ChangeSlots(SlotChanges{Put: slots}))
		}
	}
}
