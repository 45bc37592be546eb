package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func committedAt(pos protocol.LSN, micros int64) Fingerprint {
	return Fingerprint{Position: pos, XID: 700, Committed: micros}
}

func messageAt(pos protocol.LSN, checksum uint32) Fingerprint {
	return Fingerprint{Position: pos, Checksum: checksum}
}

func tailOf(items ...Fingerprint) Tail {
	tail := Tail{From: 10}
	for _, item := range items {
		tail = tail.With(item)
	}
	return tail
}

func TestAnOverlapFindsWhereHistoriesDiffer(t *testing.T) {
	const end = 100
	type sent = []Fingerprint
	first, last, message := committedAt(20, 1), committedAt(50, 2), messageAt(70, 1)
	for name, c := range map[string]struct {
		tail          Tail
		confirmed     protocol.LSN
		sent          sent
		from, differs protocol.LSN
	}{
		"a slot that went back in a crash":   {tailOf(first, last), 15, sent{last}, 50, 0},
		"a slot at the last commit":          {tailOf(first, last), 50, sent{last}, 50, 0},
		"a slot past the last item":          {tailOf(first, last), 60, nil, 60, 0},
		"a slot at the end":                  {tailOf(first, last), end, nil, end, 0},
		"a slot from before the feed began":  {tailOf(), 5, nil, 10, 0},
		"a lost transaction":                 {tailOf(first, last), 15, nil, 50, 50},
		"the same work at another time":      {tailOf(first, last), 15, sent{committedAt(50, 3)}, 50, 50},
		"a transaction in an idle stretch":   {tailOf(first), 30, sent{last}, 30, 50},
		"a transaction after the last":       {tailOf(first), 15, sent{first, last}, 20, 50},
		"messages after the last commit":     {tailOf(last, message), 15, sent{last, message}, 50, 0},
		"a lost message":                     {tailOf(message), 10, nil, 10, 70},
		"another message of the same size":   {tailOf(message), 65, sent{messageAt(70, 2)}, 65, 70},
		"a slot within a message's record":   {tailOf(last, message), 65, nil, 65, 0},
		"a lost message after one like that": {tailOf(message, messageAt(80, 1)), 65, nil, 65, 80},
		"a message after one like that":      {tailOf(message, messageAt(80, 1)), 65, sent{messageAt(80, 1)}, 65, 0},
	} {
		overlap, differs := NewOverlap(c.tail, c.confirmed, end), protocol.LSN(0)
		for i := 0; i < len(c.sent) && differs == 0; i++ {
			overlap, differs = overlap.Take(c.sent[i])
		}
		if differs == 0 {
			differs = overlap.Lacks()
		}
		if overlap.From != c.from || differs != c.differs || overlap.Empty() != (c.from == end) {
			t.Errorf("%s: compares from %d, and differs at %d", name, overlap.From, differs)
		}
	}
}

func TestATailKeepsALimitedNumberOfMessages(t *testing.T) {
	tail := tailOf(committedAt(20, 1))
	for i := range protocol.LSN(maxTailItems + 1) {
		tail = tail.With(messageAt(100+10*i, 1))
	}
	if len(tail.Items) != maxTailItems || tail.From != 101 || tail.Items[0].Position != 110 {
		t.Errorf("got %+v", tail)
	}
	if !tail.Before(261) || tail.Before(260) || (Tail{}).Before(260) || tailOf().Before(9) {
		t.Error("Before is wrong")
	}
}

func TestAnOverlapExcusesOnlyATransactionThatBeganInTheSharedHistory(t *testing.T) {
	last, further := committedAt(50, 1), committedAt(70, 2)
	before := NewOverlap(tailOf(last), 15, 100)
	after, _ := before.Take(last)
	_, notYet := before.Overdue(50)
	overdue, _ := before.Overdue(70)
	_, again := after.Overdue(70)
	for name, c := range map[string]struct{ got, want bool }{
		"begun before the last commit":     {after.MayHaveOmitted(further, 40), true},
		"begun after it":                   {after.MayHaveOmitted(further, 60), false},
		"begun nobody knows where":         {after.MayHaveOmitted(further, 0), false},
		"begun before the slot's position": {NewOverlap(tailOf(last), 65, 100).MayHaveOmitted(further, 60), true},
		"in place of the last commit":      {before.MayHaveOmitted(further, 12), false},
		"a message":                        {after.MayHaveOmitted(messageAt(70, 1), 40), false},
		"overdue at its own position":      {notYet, false},
		"overdue after that":               {overdue == last, true},
		"overdue once it has come":         {again, false},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %t", name, c.got)
		}
	}
}
