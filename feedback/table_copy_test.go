package feedback

import (
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestCreditCopies(t *testing.T) {
	copyBy := func(subscription protocol.SubscriptionID, table protocol.RelationID, snapshot protocol.LSN) TableCopy {
		return TableCopy{Subscription: subscription, Table: tableName(table), Snapshot: snapshot, Began: epoch}
	}
	byX := []TableCopy{copyBy("x", 1, 5)}
	lacking, unknown := Copier{Lacks: true}, Copier{}
	for name, c := range map[string]struct {
		slots  []Copier
		copies []TableCopy
		want   string
	}{
		"no copy":                      {[]Copier{lacking}, nil, "[{ map[]}]"},
		"the only unknown one":         {[]Copier{lacking, {Subscription: "y"}}, byX, "[{x map[t1:0/5]} {y map[]}]"},
		"it may be another's refresh":  {[]Copier{lacking, unknown}, byX, "[{ map[]} { map[]}]"},
		"it is known to be another's":  {[]Copier{lacking, {Subscription: "x"}}, byX, "[{ map[]} {x map[]}]"},
		"it is from before the change": {[]Copier{{Lacks: true, Since: epoch.Add(time.Hour)}}, byX, "[{ map[]}]"},
		"two wait, and one has copied": {[]Copier{lacking, lacking}, byX, "[{ map[]} { map[]}]"},
		"it was a slot's that is gone": {
			[]Copier{lacking}, []TableCopy{{Subscription: "x", Snapshot: 5, Began: epoch, Matched: true}}, "[{ map[]}]",
		},
		"known ones need no count": {
			[]Copier{{Subscription: "x", Lacks: true}, {Subscription: "y", Lacks: true}}, byX,
			"[{x map[t1:0/5]} {y map[]}]",
		},
		"an unknown one may be its clone": {
			[]Copier{{Subscription: "x", Lacks: true}, unknown}, byX, "[{x map[]} { map[]}]",
		},
		"the unknown one is no clone": {
			[]Copier{{Subscription: "x", Lacks: true}, unknown}, []TableCopy{copyBy("x", 1, 5), copyBy("y", 2, 6)},
			"[{x map[t1:0/5]} {y map[t2:0/6]}]",
		},
		"two are clones": {
			[]Copier{{Subscription: "x", Lacks: true}, {Subscription: "x"}}, byX, "[{x map[]} {x map[]}]",
		},
		"the slot has gone to another subscription": {
			[]Copier{{Subscription: "y", Lacks: true}}, byX, "[{x map[t1:0/5]}]",
		},
		"a known one waits beside an unknown one": {
			[]Copier{{Subscription: "y", Lacks: true}, unknown}, byX, "[{y map[]} { map[]}]",
		},
		"both have copied one table": {
			[]Copier{lacking, lacking}, []TableCopy{copyBy("x", 1, 5), copyBy("x", 2, 6), copyBy("y", 1, 7)},
			"[{ map[t1:0/5]} { map[t1:0/5]}]",
		},
	} {
		if got := fmt.Sprint(CreditCopies(c.slots, c.copies)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestCopyMakesUpOnlyForALegThatEndsByItsSnapshot(t *testing.T) {
	fit := &Fit{Missing: []protocol.QualifiedName{tableName(1), tableName(2), tableName(3)}}
	if got := fmt.Sprint(Copied{tableName(1): 10, tableName(2): 9}.Lacking(fit, 10)); got != "[t2 t3]" {
		t.Errorf("the leg lacks %s", got)
	}
}

func TestTableThatSeveralLegsLackIsOneFlaw(t *testing.T) {
	one, two := []protocol.QualifiedName{tableName(1)}, []protocol.QualifiedName{tableName(1), tableName(2)}
	for want, legs := range [][]Mismatch{
		{{}},
		{{Tables: one}, {Tables: one}},
		{{Tables: two}},
		{{Tables: two, Binary: true}, {Tables: one, Binary: true}},
	} {
		if got := CountFlaws(legs); got != want {
			t.Errorf("%+v has %d flaws, want %d", legs, got, want)
		}
	}
}
