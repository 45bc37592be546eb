package feedback

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

func synchrony(standbys, slots string) Synchrony {
	return Synchrony{Standbys: protocol.ParseStandbyNames(standbys), Slots: protocol.ParseStandbyNames(slots)}
}

func at(flush, apply protocol.LSN) protocol.StandbyStatus {
	return protocol.StandbyStatus{Write: flush, Flush: flush, Apply: apply}
}

func seatingText(seating Seating) string {
	var words []string
	for _, standIn := range seating.Chosen {
		word := fmt.Sprint(standIn.Voter, standIn.Slot)
		if standIn.Mute {
			word += "(mute)"
		}
		words = append(words, word)
	}
	for _, i := range seating.Starved {
		words = append(words, fmt.Sprint(i, "(starved)"))
	}
	return strings.Join(words, " ")
}

func TestWhoGetsAStandIn(t *testing.T) {
	voters := []Voter{
		0: {ApplicationName: "sub", Logical: true, Status: at(1, 1)},
		1: {ApplicationName: "late", Logical: true, Status: at(1, 1), HeldBack: true},
		2: {ApplicationName: "leaf", Slot: "leaf", IsRelay: true, Status: at(1, 1)},
		3: {ApplicationName: "backup"},
		4: {ApplicationName: "DB1", Slot: "s1", Status: at(1, 1)},
		5: {ApplicationName: "db2", Status: at(1, 1)},
		6: {ApplicationName: "db3", Status: at(1, 1)},
		7: {ApplicationName: "walrelay", Slot: "s7", Status: at(1, 1)},
		8: {ApplicationName: "hungry", Status: at(1, 1), Starved: true},
	}
	for _, c := range []struct{ standbys, slots, want string }{
		{"", "", ""},
		{"db1, nobody", "", "4"},
		{"ANY 2 (late, leaf, backup)", "", "1 2 3"},
		{"walrelay", "", ""},
		{"walrelay", "s7", "7s7(mute)"},
		{"", "s1, leaf", "2leaf(mute) 4s1"},
		{"leaf", "leaf", "2leaf"},
		{"db1", "s1", "4s1"},
		{"hungry, db2", "", "5 8(starved)"},
		{"*", "", "4 5 6"},
		{"ANY 4 (*)", "leaf", "2leaf(mute) 4 5 6 0"},
		{"leaf, sub, *", "", "0 2 4 5 6"},
	} {
		if got := seatingText(synchrony(c.standbys, c.slots).Seat(voters, "walrelay", at(1, 1))); got != c.want {
			t.Errorf("%q and %q: got %q, want %q", c.standbys, c.slots, got, c.want)
		}
	}
}

func TestAConsumerThatDrainsTheSpoolKeepsItsStandIn(t *testing.T) {
	voters := []Voter{
		0: {ApplicationName: "s", Starved: true, Seated: true, Draining: true},
		1: {ApplicationName: "s", Starved: true, Seated: true},
		2: {ApplicationName: "s", Starved: true, Draining: true},
	}
	if got := seatingText(synchrony("s", "").Seat(voters, "walrelay", at(1, 1))); got != "0 1(starved) 2(starved)" {
		t.Errorf("got %q", got)
	}
}

func TestAStarPrefersTheConsumersThatKeepPace(t *testing.T) {
	voters := []Voter{
		0: {Status: at(9, 9)},
		1: {Status: at(1, 1), Seated: true},
		2: {Status: at(9, 1), Seated: true},
		3: {Status: at(9, 9), Seated: true},
		4: {Status: at(9, 9), Logical: true},
		5: {Status: at(20, 20), IsRelay: true},
	}
	if got := seatingText(synchrony("*", "").Seat(voters, "walrelay", Pace(voters))); got != "3 0 4" {
		t.Errorf("got %q", got)
	}
}

func TestStandInsHaveALimit(t *testing.T) {
	voters := slices.Repeat([]Voter{{ApplicationName: "a"}, {ApplicationName: "b", Status: at(1, 1)}}, MaxStandIns+1)
	seating := synchrony("a, *", "").Seat(voters, "walrelay", at(1, 1))
	if len(seating.Chosen) != MaxStandIns || !slices.Equal(seating.OverLimit, []int{2 * MaxStandIns}) {
		t.Errorf("got %+v", seating)
	}
}

func TestWhenAConsumerHasCaughtUp(t *testing.T) {
	began := time.Now()
	progress := CatchUp{Target: 100, Since: began}
	for _, step := range []struct {
		sent, end protocol.LSN
		after     time.Duration
		want      bool
	}{
		{99, 100, 0, false},
		{100, 200, time.Minute, false},
		{199, 210, time.Minute + catchUpLag, false},
		{200, 210, time.Minute + catchUpLag, true},
		{210, 210, time.Hour, true},
	} {
		var done bool
		progress, done = progress.Step(step.sent, step.end, began.Add(step.after))
		if done != step.want {
			t.Errorf("%+v: got %t", step, done)
		}
	}
}

func TestAVoteNeverCountsForMoreThanTheConsumerHas(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		draw := func(name string) protocol.LSN { return protocol.LSN(rapid.IntRange(0, 5).Draw(t, name)) }
		has := protocol.StandbyStatus{Write: draw("write"), Flush: draw("flush"), Apply: draw("apply")}
		shared, received, answering := draw("shared"), draw("received"), rapid.Bool().Draw(t, "answering")
		vote := Vote(has, shared, received, answering)
		exact := protocol.StandbyStatus{
			Write: min(has.Write, shared), Flush: min(has.Flush, shared), Apply: min(has.Apply, shared),
		}
		// PostgreSQL counts no report without a flush position, and shuts down by the write position of such a one.
		if vote != exact && (!answering || vote.Flush != 0) {
			t.Errorf("got %+v, want %+v", vote, exact)
		}
		if answering && cmp.Or(vote.Flush, vote.Write) < received {
			t.Errorf("%+v holds up a shutdown at %s", vote, received)
		}
	})
}

func TestAFollowedNamesakeStaysWhileItIsNamed(t *testing.T) {
	followed := Move{Phase: SlotTakingOver, Flushed: 20, Namesake: Namesake{Position: 10, Followed: true}, Protected: true}
	for _, c := range []struct {
		phase SlotPhase
		seen  Sighting
		want  MoveAction
		noted bool
	}{
		{SlotTakingOver, Sighting{Exists: true, Position: 20, Synchronized: true}, MoveRest, false},
		{SlotTakingOver, Sighting{Exists: true, Position: 20}, MoveDrop, false},
		{SlotTakingOver, Sighting{Exists: true, Position: 21}, MoveRest, true},
		{SlotTakingOver, Sighting{Exists: true, Position: 21, Synchronized: true}, MoveRest, true},
		{SlotDropping, Sighting{Exists: true, Position: 20, Synchronized: true}, MoveDrop, false},
	} {
		move := followed
		move.Phase, move.Run = c.phase, MoveRun{Secured: true, Seen: &c.seen}
		if step := move.Next(); step.Action != c.want || (step.Note != "") != c.noted {
			t.Errorf("%s with %+v: got %+v", c.phase, c.seen, step)
		}
	}
}

func TestAStrangersSlotIsNotFollowed(t *testing.T) {
	owned, moved := Move{Phase: SlotOwned, Flushed: 20}, Sighting{Exists: true, Position: 15}
	takingOver := Move{Phase: SlotTakingOver, Flushed: 20, Namesake: Namesake{Position: 10}}
	followed := takingOver
	followed.Namesake.Followed = true
	got := []bool{
		owned.MayFollow(Sighting{}), owned.MayFollow(Sighting{Exists: true}), followed.MayFollow(moved),
		owned.MayFollow(moved), takingOver.MayFollow(moved), owned.MayFollow(Sighting{Exists: true, OtherType: true}),
		Move{Phase: SlotReleasing}.MayFollow(Sighting{}),
	}
	if want := []bool{true, true, true, false, false, false, false}; !slices.Equal(got, want) {
		t.Errorf("got %t, want %t", got, want)
	}
}

func TestFeedsAreAwaitedAlsoForALowerRelaysSubscriber(t *testing.T) {
	synchrony := Synchrony{Standbys: protocol.ParseStandbyNames("s")}
	lowerFeed := Voter{ApplicationName: "leaf_f1", Logical: true, IsRelay: true}
	for what, c := range map[string]struct {
		voters []Voter
		want   bool
	}{
		"a subscriber":                   {[]Voter{{ApplicationName: "s", Logical: true}}, true},
		"a lower relay's stand-in":       {[]Voter{lowerFeed, {ApplicationName: "s"}}, true},
		"a standby beside a lower relay": {[]Voter{lowerFeed, {ApplicationName: "s", Slot: "s"}}, false},
		"a standby without a slot":       {[]Voter{{ApplicationName: "s"}}, false},
		"a lower relay alone":            {[]Voter{lowerFeed}, false},
	} {
		seating := synchrony.Seat(c.voters, "walrelay", protocol.StandbyStatus{})
		if got := seating.AwaitsFeeds(c.voters); got != c.want {
			t.Errorf("%s: got %t, want %t", what, got, c.want)
		}
	}
}
