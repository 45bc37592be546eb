package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestAChangeWaitsForWhatItBuildsOn(t *testing.T) {
	row := func(op protocol.Op, found, left protocol.Digest) Touch {
		return Touch{Op: op, Table: 1, Found: found, Left: left}
	}
	insert, update, remove := protocol.OpInsert, protocol.OpUpdate, protocol.OpDelete
	elsewhere, truncate := Touch{Op: update, Table: 2}, Touch{Op: protocol.OpTruncate}
	for name, c := range map[string]struct {
		earlier, later Touch
		waits          bool
	}{
		"the same row":           {row(insert, 1, 1), row(update, 1, 1), true},
		"another row":            {row(update, 1, 1), row(update, 2, 2), false},
		"a deleted row's key":    {row(remove, 1, 1), row(insert, 1, 1), true},
		"a key that was left":    {row(update, 1, 2), row(insert, 1, 1), true},
		"a key that was taken":   {row(update, 1, 2), row(remove, 2, 2), true},
		"moving to a freed key":  {row(remove, 1, 1), row(update, 2, 1), true},
		"inserts without a key":  {row(insert, 0, 0), row(insert, 0, 0), false},
		"an unknown later row":   {row(insert, 1, 1), row(remove, 0, 0), true},
		"an unknown earlier row": {row(remove, 0, 0), row(insert, 1, 1), true},
		"another table":          {row(remove, 0, 0), elsewhere, false},
		"a TRUNCATE before":      {truncate, row(insert, 1, 1), true},
		"a TRUNCATE after":       {row(insert, 1, 1), truncate, true},
	} {
		f := NewFootprint(2)
		f.Add(c.earlier)
		if got := f.Blocks(c.later); got != c.waits {
			t.Errorf("%s: got %t", name, got)
		}
	}

	f := NewFootprint(MaxWorkers)
	for n := range protocol.Digest(maxFootprintRows) {
		f.Add(row(insert, n+1, n+1))
	}
	if !f.Full() || f.Size() > 1<<20 || !f.Blocks(row(update, maxFootprintRows, maxFootprintRows)) || f.Blocks(elsewhere) {
		t.Error("a footprint past its limit does not go by tables")
	}
	f.Forget()
	if f.Size() != 0 || !f.Blocks(elsewhere) {
		t.Error("a footprint that has forgotten its rows lets a change pass")
	}
}

func TestNoGroupReachesOverATableCopy(t *testing.T) {
	c := CopyFree{Since: 100}.Interrupt(200, 0)
	c.Since = 300
	for span, want := range map[Span]bool{
		{50, 150}: false, {100, 200}: true, {150, 201}: false, {210, 220}: false, {150, 350}: false, {300, 900}: true,
	} {
		if got := c.Covers(span); got != want {
			t.Errorf("%v: got %t", span, got)
		}
	}
	if c.In(1).Covers(Span{300, 900}) || c.Interrupt(150, 0).Covers(Span{140, 160}) {
		t.Error("a stretch has outlived its relay's generation, or a copy within it")
	}
	for _, next := range []Span{{400, 410}, {500, 600}, {700, 900}} {
		c = c.Interrupt(c.Since+1, 0)
		c.Since = next.From
		c = c.Interrupt(next.To, 190)
		c.Since = next.To + 5
	}
	if !c.Covers(Span{500, 600}) || !c.Covers(Span{700, 900}) || c.Covers(Span{100, 150}) {
		t.Errorf("the longest stretches ahead were not kept: %+v", c)
	}
}

func TestSetbacksInARowKeepASlotSerialForLonger(t *testing.T) {
	now, within, past := time.Unix(1e9, 0), Item{Position: 150}, Item{Position: 200}
	var s Setback
	for _, rest := range []time.Duration{0, 30 * time.Second, time.Minute, 2 * time.Minute} {
		s = s.Again(Span{100, 200}, now)
		if s.Serial(past, now.Add(rest-1)) != (rest > 0) || s.Serial(past, now.Add(rest)) {
			t.Errorf("setback %d does not last %s", s.Times, rest)
		}
		now = now.Add(rest + time.Second)
	}
	if !s.Forgiven().Serial(within, now.Add(time.Hour)) || s.Forgiven().Serial(past, s.At) {
		t.Error("an operator must end the rest, and leave the span")
	}
	resumed, past150 := s.Resume(150)
	_, again := resumed.Resume(150)
	if _, atStart := s.Resume(100); !past150 || again || atStart {
		t.Error("only the first stream, and only if it starts within the span, claims unreported groups")
	}
	if later := s.Again(Span{}, now.Add(setbackMemory)); later.Times != 1 {
		t.Errorf("a much later setback is number %d", later.Times)
	}
}

// modelSubscriber takes a time for each byte of a plain batch, and another for each byte of a group.
type modelSubscriber struct {
	plain, grouped time.Duration
	hotRows        bool
}

// drain has a planner send an endless backlog to the subscriber for two minutes. It returns the speed as a multiple of
// the plain stream's, the longest time for a batch, and the most batches that were on their way.
func (m modelSubscriber) drain(timeout time.Duration) (gain float64, longest time.Duration, mostAhead int) {
	p := Planner{Pacer: Pacer{Workers: 4, Timeout: timeout}, CopyFree: CopyFree{Since: 1}}
	start, pos := time.Unix(1e9, 0), protocol.LSN(1)
	now, applied := start, 0
	for now.Sub(start) < 2*time.Minute {
		for !p.WaitUntil().After(now) {
			next := Sendable{Item: Item{Position: pos}, End: pos + 1, Bytes: 100}
			state := p.Begin(next, pos == 1, now)
			b := Batch{Group: state == ApplyParallel, Compared: state == ApplyMeasuring, Began: now, Ended: now}
			b.Bytes, b.Collided = p.Size(b.Group), m.hotRows
			b.Span = Span{pos, pos + protocol.LSN(b.Bytes)}
			p.Sent(b)
			pos = b.To
		}
		oldest, each := p.unreported[0], m.plain
		if oldest.Group {
			each = m.grouped
		}
		took := each * time.Duration(oldest.Bytes)
		now, applied = now.Add(took), applied+oldest.Bytes
		longest, mostAhead = max(longest, took), max(mostAhead, len(p.unreported))
		p.Report(oldest.To, now)
	}
	return float64(m.plain) * float64(applied) / float64(now.Sub(start)), longest, mostAhead
}

func TestThePacerKeepsToTheFasterWay(t *testing.T) {
	const each = 10 * time.Microsecond
	for name, c := range map[string]struct {
		modelSubscriber
		least float64
	}{
		"workers help":   {modelSubscriber{plain: each, grouped: each / 4}, 3.9},
		"no workers":     {modelSubscriber{plain: each, grouped: each * 11 / 10}, 0.985},
		"far slower":     {modelSubscriber{plain: each, grouped: each * 2}, 0.85},
		"rows are hot":   {modelSubscriber{plain: each, grouped: each * 10, hotRows: true}, 0.999},
		"a slow machine": {modelSubscriber{plain: 10 * each, grouped: 10 * each / 4}, 3.8},
	} {
		gain, longest, ahead := c.drain(time.Minute)
		if gain < c.least || longest > 3*time.Second || ahead > 7 {
			t.Errorf("%s: %.3f times the plain speed, with up to %s for a batch and %d on their way", name, gain, longest, ahead)
		}
	}
	if _, longest, _ := (modelSubscriber{plain: each, grouped: each}).drain(2 * time.Second); longest > time.Second/4 {
		t.Errorf("a group takes %s of a timeout of 2s", longest)
	}
}

func TestOnlyAnOrdinaryBacklogIsGrouped(t *testing.T) {
	now := time.Unix(1e9, 0)
	p := Planner{
		Pacer:    Pacer{Workers: 2, plain: speed{took: time.Second}, apart: true},
		CopyFree: CopyFree{Since: 100}, Setback: Setback{Span: Span{500, 600}},
	}
	at := func(pos protocol.LSN, bytes int) Sendable {
		return Sendable{Item: Item{Position: pos}, End: pos + 1, Bytes: bytes, Released: now.Add(-time.Second)}
	}
	fresh, special := at(200, 1), at(200, 1)
	fresh.Released, special.Special = now, true
	for _, c := range []struct {
		Sendable
		begins ApplyState
		joins  bool
	}{
		{at(200, 1), ApplyParallel, true},
		{fresh, ApplyCaughtUp, true},
		{special, ApplySingle, false},
		{at(200, maxStreamed), ApplySingle, false},
		{at(500, 1), ApplySetback, false},
		{at(50, 1), ApplyTableCopy, false},
		{at(50, minGroup), ApplyParallel, false},
	} {
		begins, joins := p.Begin(c.Sendable, false, now), p.Joins(Batch{Span: Span{From: c.Position - 1}}, c.Sendable, now)
		if begins != c.begins || joins != c.joins {
			t.Errorf("%+v: got %s and %t", c, begins, joins)
		}
	}
	if got := p.Begin(at(200, 1), true, now); got != ApplyCaughtUp {
		t.Errorf("the first transaction after a wait: got %s", got)
	}
}

// A subscriber that is far away must not be left waiting for batches, even if it only gets plain ones.
func TestThePacerFillsALongLink(t *testing.T) {
	const each, runTime = 200 * time.Nanosecond, 30 * time.Second
	for _, roundTrip := range []time.Duration{20 * time.Millisecond, 50 * time.Millisecond, 150 * time.Millisecond} {
		for _, workers := range []int{2, 4} {
			p := Pacer{Workers: workers, Timeout: time.Minute}
			start, pos := time.Unix(1e9, 0), protocol.LSN(0)
			// reports has the time at which each unreported batch's report arrives, and last is the latest of those.
			now, last, reports := start, start, []time.Time(nil)
			for now.Sub(start) < runTime {
				for !p.WaitUntil().After(now) {
					b := Batch{Bytes: p.Size(false), Began: now, Ended: now}
					b.Span = Span{pos, pos + protocol.LSN(b.Bytes)}
					p.Sent(b)
					last = now.Add(max(roundTrip, last.Sub(now)) + each*time.Duration(b.Bytes))
					pos, reports = b.To, append(reports, last)
				}
				now, reports = reports[0], reports[1:]
				p.Report(p.unreported[0].To, now)
			}
			idle := last.Sub(start) - each*time.Duration(pos)
			if idle > 12*roundTrip {
				t.Errorf("%s away with %d workers, the subscriber waited for %s", roundTrip, workers, idle)
			}
		}
	}
}
