package feedback

import (
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestUsefulStartsBeginAtTheSlot(t *testing.T) {
	got := UsefulStarts(20, []protocol.LSN{40, 0, 30, 10, 40})
	if want := []protocol.LSN{20, 30, 40}; !slices.Equal(got, want) {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestWhenAPublicationsAgeCannotMatter(t *testing.T) {
	for wants, want := range map[string][2]bool{
		"a": {true, true}, "a,b": {true, true}, "a,b,c": {false, true}, "a,c": {false, false},
	} {
		change := Republishing{Has: []string{"a", "b"}, Wants: strings.Split(wants, ",")}
		if got := [2]bool{change.DecodesAnywhere(17), change.DecodesAnywhere(18)}; got != want {
			t.Errorf("from a,b to %s, on 17 and 18: got %t, want %t", wants, got, want)
		}
	}
}

func TestAPublicationIsDatedByALookOrByItsTransaction(t *testing.T) {
	change := Republishing{
		Today: map[string]protocol.Publication{"seen": {Altered: 900}, "old": {Altered: 99}, "young": {Altered: 100}},
		Census: Census{
			Publications: map[string]Definition{"seen": {Since: 20}}, Horizons: []CensusHorizon{{Position: 10, Xmin: 100}},
		},
	}
	for wants, want := range map[string][2]bool{
		"seen": {false, true}, "old": {true, true}, "old,young": {false, false}, "missing": {false, false},
	} {
		change.Wants = strings.Split(wants, ",")
		if got := [2]bool{change.ExistedAt(19), change.ExistedAt(20)}; got != want {
			t.Errorf("%s, at 19 and 20: got %t, want %t", wants, got, want)
		}
	}
}

func TestOnlyPostgreSQL18GoesWithoutAnAddedPublication(t *testing.T) {
	has := []string{"a", "b"}
	for _, c := range []struct {
		major        int
		wants, needs []string
	}{
		{17, []string{"a", "b", "c"}, []string{"a", "b", "c"}},
		{18, []string{"a", "b", "c"}, nil},
		{18, []string{"a"}, nil},
		{18, []string{"a", "c"}, []string{"c"}},
	} {
		if got := (Republishing{Has: has, Wants: c.wants}).MustExist(c.major); !slices.Equal(got, c.needs) {
			t.Errorf("on %d, a change to %v needs %v", c.major, c.wants, got)
		}
	}
}
