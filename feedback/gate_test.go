package feedback

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

// bench is a slot with a fake clock. Its items are numbered from 1, and item n has the
// transaction ID n and the position 10n.
type bench struct {
	now      time.Time
	policy   Policy
	gate     Gate
	delivery Delivery
	items    []Item
	tallies  map[protocol.LSN]Tally
	skips    map[protocol.LSN]Skip
	// next is the index of the stream's next item.
	next int
}

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func newBench() *bench {
	return &bench{
		now: epoch, delivery: Delivery{}.Begin(1), tallies: map[protocol.LSN]Tally{}, skips: map[protocol.LSN]Skip{},
	}
}

func (b *bench) spool(op protocol.Op, rows uint64, age time.Duration) {
	n := len(b.items) + 1
	item := Item{Position: protocol.LSN(10 * n), XID: protocol.XID(n), Committed: b.now.Add(-age), Received: b.now}
	b.items, b.tallies[item.Position] = append(b.items, item), Tally{{Op: op, Rows: rows}}
}

// decide runs the gate on the stream's next item, as a sender does.
func (b *bench) decide() (Item, Verdict) {
	item := b.items[b.next]
	skip := b.skips[item.Position]
	verdict, next := b.gate.Decide(b.policy, item, skip, nil, b.now)
	if verdict.Action == NeedTally {
		left := slices.Clone(b.tallies[item.Position])
		left[0].Rows -= uint64(len(skip.Rows))
		verdict, next = b.gate.Decide(b.policy, item, skip, &left, b.now)
	}
	b.gate = next
	if !verdict.Action.Closed() {
		b.next, b.delivery = b.next+1, b.delivery.Pass(item, verdict.Action == Send)
	}
	return item, verdict
}

// outcome runs the stream until it has to wait, and says what it did.
func (b *bench) outcome() string {
	var events []string
	for b.next < len(b.items) {
		item, verdict := b.decide()
		event := fmt.Sprint(verdict.Action, " ", item.XID)
		if verdict.Action == Delayed {
			event += fmt.Sprint(" for ", verdict.Release.Sub(b.now))
		} else if verdict.Skip.Partial() {
			event += fmt.Sprint(" without ", verdict.Skip.Rows)
		}
		events = append(events, event)
		if verdict.Action.Closed() {
			break
		}
	}
	if b.delivery.Suspect(0) {
		events = append(events, fmt.Sprintf("%d resent %d times", b.delivery.Resent.XID, b.delivery.Resent.Times))
	}
	return strings.Join(events, ", ")
}

func (b *bench) run(t *testing.T, words []string) {
	t.Helper()
	words = append(words, "0", "0", "0")
	duration := func(i int) time.Duration { d, _ := time.ParseDuration(words[i]); return d }
	number := func(i int) int { n, _ := strconv.Atoi(words[i]); return n }
	position := protocol.LSN(10 * number(1))
	commands := map[string]func(){
		"wait":       func() { b.now = b.now.Add(duration(1)) },
		"spool":      func() { b.spool(protocol.Op(words[1]), uint64(number(2)), duration(3)) },
		"rule-delay": func() { b.policy.Delay = duration(1) },
		"rule-hold": func() {
			b.policy.Hold = append(b.policy.Hold, Match{Op: protocol.Op(words[1]), MinRows: uint64(number(2))})
		},
		"delay":    func() { b.gate.OwnDelay, b.gate.Delay = words[1] != "default", duration(1) },
		"pause":    func() { b.gate = b.gate.Pause() },
		"resume":   func() { b.gate, _ = b.gate.Resume() },
		"step":     func() { b.gate = b.gate.Step(b.items[number(1)-1]) },
		"stop":     func() { b.gate = b.gate.StopBefore(Stop{Position: position, CatchUp: words[2] == "catch-up"}) },
		"stop-xid": func() { b.gate = b.gate.StopBefore(Stop{XID: protocol.XID(number(1))}) },
		"stop-in":  func() { b.gate = b.gate.StopBefore(Stop{Time: b.now.Add(duration(1))}) },
		"skip":     func() { b.skips[position] = b.skips[position].With(Skip{Whole: true}) },
		"skip-row": func() {
			added := Skip{Rows: []uint64{uint64(number(2))}, Numbering: Numbering(number(3))}
			b.skips[position] = b.skips[position].With(added)
		},
		"unskip":    func() { b.skips[position] = b.skips[position].Without(Skip{Whole: true}) },
		"reconnect": func() { b.next, b.delivery = number(1)-1, b.delivery.End().Begin(position) },
		"rewind":    func() { b.next, b.gate, b.delivery = number(1)-1, b.gate.Rewind(), Delivery{}.Begin(position) },
	}
	if commands[words[0]] == nil {
		t.Fatalf("unknown command %q", words[0])
	}
	commands[words[0]]()
}

func TestGateTranscripts(t *testing.T) {
	runTranscripts(t, "testdata/gate.txt", func() transcriptBench { return newBench() })
}

// TestNothingPassesAClosedGate steers a slot at random, and checks each item that goes by
// against what the operator has asked for. In the end all must have gone by.
func TestNothingPassesAClosedGate(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := newBench()
		b.policy.Hold = []Match{{Op: protocol.OpDelete, MinRows: 2}}
		var (
			paused         bool
			stop           protocol.LSN
			stepped, shown = map[protocol.LSN]bool{}, map[protocol.LSN]bool{}
			span           = rapid.Map(rapid.IntRange(0, 5), func(n int) time.Duration {
				return time.Duration(n) * time.Minute
			})
		)
		ahead := func(t *rapid.T) protocol.LSN {
			return protocol.LSN(10 * (b.next + rapid.IntRange(1, 4).Draw(t, "ahead")))
		}
		t.Repeat(map[string]func(*rapid.T){
			"spool": func(t *rapid.T) {
				b.spool(protocol.OpDelete, rapid.Uint64Range(1, 2).Draw(t, "rows"), span.Draw(t, "age"))
			},
			"wait":  func(t *rapid.T) { b.now = b.now.Add(span.Draw(t, "time")) },
			"delay": func(t *rapid.T) { b.gate.OwnDelay, b.gate.Delay = true, span.Draw(t, "delay") },
			"pause": func(*rapid.T) { b.gate, paused = b.gate.Pause(), true },
			"skip":  func(t *rapid.T) { b.skips[ahead(t)] = Skip{Whole: true} },
			"stop":  func(t *rapid.T) { stop = ahead(t); b.gate = b.gate.StopBefore(Stop{Position: stop}) },
			"resume": func(*rapid.T) {
				held := b.gate.Hold.Position
				b.gate, _ = b.gate.Resume()
				if !paused && held != 0 {
					shown[held] = true
				} else if !paused {
					stop = 0
				}
				paused = false
			},
			"step": func(*rapid.T) {
				if b.next < len(b.items) {
					item := b.items[b.next]
					paused = paused || b.gate.Hold.Blocks(item)
					if stop != 0 && item.Position >= stop {
						paused, stop = true, 0
					}
					b.gate, stepped[item.Position] = b.gate.Step(item), true
				}
			},
			"": func(t *rapid.T) {
				for b.next < len(b.items) {
					item, verdict := b.decide()
					pos, sent := item.Position, verdict.Action == Send
					early := b.now.Before(item.Received.Add(b.gate.Delay))
					unseen := sent && b.tallies[pos][0].Rows >= 2 && !shown[pos]
					switch {
					case verdict.Action.Closed():
						return
					case sent == b.skips[pos].Whole,
						!stepped[pos] && (paused || early || unseen || stop != 0 && pos >= stop):
						t.Fatalf("%s %d under %+v", verdict.Action, item.XID, b.gate)
					}
				}
			},
		})
		b.now = b.now.Add(time.Hour)
		for range len(b.items) + 3 {
			b.gate, _ = b.gate.Resume()
			b.outcome()
		}
		if b.next != len(b.items) {
			t.Fatalf("item %d is stuck behind %+v", b.next+1, b.gate)
		}
	})
}

func TestStandingOfAnItem(t *testing.T) {
	sent := Delivery{}.Begin(20).Pass(Item{Position: 30}, true).Pass(Item{Position: 40}, false)
	// The item at n was received after n minutes, and the relay starts again after 100.
	crashed := func(g Gate) Delivery {
		return Delivery{}.Begin(20).Stored().Recover(g, Policy{}, epoch.Add(100*time.Minute))
	}
	for _, c := range []struct {
		delivery      Delivery
		pos, reported protocol.LSN
		want          Standing
	}{
		{sent, 10, 0, Applied}, {sent, 30, 31, Applied}, {sent, 30, 30, InFlight},
		{sent, 40, 0, InFlight}, {sent, 50, 0, Waiting},
		{sent.End(), 30, 0, SentBefore}, {sent.End(), 40, 0, Waiting},
		{sent.End().Begin(35), 30, 0, Applied}, {sent.End().Begin(5), 10, 0, SentBefore},
		{crashed(Gate{}), 90, 0, SentBefore}, {crashed(Gate{}), 101, 0, Waiting},
		{crashed(Gate{}).Begin(20), 90, 0, Waiting},
		{crashed(Gate{Paused: true, Stepped: 51}), 50, 0, SentBefore}, {crashed(Gate{Paused: true}), 50, 0, Waiting},
		{crashed(Gate{OwnDelay: true, Delay: time.Hour}), 40, 0, SentBefore},
		{crashed(Gate{OwnDelay: true, Delay: time.Hour}), 41, 0, Waiting},
		{crashed(Gate{Stop: Stop{Position: 50}}), 50, 0, Waiting},
		{crashed(Gate{OwnDelay: true, Delay: time.Hour, Stop: Stop{Position: 50, CatchUp: true}}), 49, 0, SentBefore},
	} {
		item := Item{Position: c.pos, Received: epoch.Add(time.Duration(c.pos) * time.Minute)}
		if got := c.delivery.Standing(item, c.reported); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestMatchSumsOverTables(t *testing.T) {
	name := func(schema, table string) protocol.QualifiedName {
		return protocol.QualifiedName{Schema: schema, Name: table}
	}
	tally := Tally{
		{Table: name("a", "t"), Op: protocol.OpDelete, Rows: 3},
		{Table: name("b", "t"), Op: protocol.OpDelete, Rows: 4},
		{Table: name("a", "t"), Op: protocol.OpInsert, Rows: 5},
		{Table: name("a", "Gone"), Op: protocol.OpTruncate, Rows: 1},
	}
	for match, want := range map[Match]bool{
		{Op: protocol.OpDelete, MinRows: 7}: true, {Op: protocol.OpDelete, MinRows: 8}: false,
		{Op: protocol.OpUpdate}:             false,
		{Table: name("", "T"), MinRows: 12}: true, {Table: name("a", "t"), MinRows: 9}: false,
		{Table: name("c", "t")}:                 false,
		{Table: name("", "Gone"), MinRows: 1e9}: true, {Table: name("", "gone")}: false,
	} {
		if match.Matches(tally) != want {
			t.Errorf("%s: want %t", match, want)
		}
	}
}
