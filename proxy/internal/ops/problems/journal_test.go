package problems

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestTheLogHasEachBeginningAndEndOnce(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	journal := NewJournal(zap.New(core))
	for _, step := range []struct {
		second int
		// cause is empty for a list without the problem. since is the second at which the problem counts as begun.
		cause, logged string
		since         int
	}{
		{0, "refused on port 1", "a problem began", 0},
		{1, "refused on port 1", "", 0},
		{2, "refused on port 2", "", 0},
		{3, "starting up", "a problem has changed", 0},
		{4, "refused on port 3", "", 0},
		{5, "", "", 0},
		{9, "refused on port 3", "", 0},
		{10, "", "", 0},
		{8, "a list that was overtaken", "", 0},
		{15, "", "a problem ended", 0},
		{16, "", "", 0},
		{17, "refused on port 1", "a problem began", 17},
	} {
		var list []admin.Problem
		if step.cause != "" {
			list = []admin.Problem{{Kind: admin.KindUpstreamDown, Level: admin.Failure, Cause: step.cause}}
		}
		journal.Note(now.Add(time.Duration(step.second)*time.Second), list)
		logged := ""
		for _, line := range logs.TakeAll() {
			logged += line.Message
		}
		wrongSince := func(p admin.Problem) bool { return p.Since.Sub(now) != time.Duration(step.since)*time.Second }
		if logged != step.logged || slices.ContainsFunc(list, wrongSince) {
			t.Errorf("at second %d: logged %q, want %q; the list is %+v", step.second, logged, step.logged, list)
		}
	}
}

func TestAProblemWhoseCauseKeepsChangingDoesNotFillTheLog(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	journal := NewJournal(zap.New(core))
	for i := range 100 {
		journal.Note(now, []admin.Problem{{Kind: admin.KindFeedDown, Cause: strings.Repeat("x", i+1)}})
	}
	if logs.Len() != maxCauses {
		t.Errorf("the log has %d lines", logs.Len())
	}
}

func TestFindingsOfOneTopicAreSeparateProblems(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	journal, kind := NewJournal(zap.New(core)), admin.SetupKind(admin.TopicRole)
	for days := range 3 {
		journal.Note(now, []admin.Problem{
			{Kind: kind, Cause: "a superuser"}, {Kind: kind, Cause: fmt.Sprint("ends in ", days)},
		})
	}
	if began := logs.FilterMessage("a problem began").Len(); began != 2 || logs.Len() != 2 {
		t.Errorf("the log has %+v", logs.All())
	}
}
