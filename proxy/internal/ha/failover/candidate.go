package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// candidate collects the reasons against promoting one standby.
type candidate struct {
	*standby
	admin.Candidate
	server  upstream.Server
	history protocol.History
}

func (c *candidate) add(code admin.ReasonCode, format string, args ...any) {
	c.Reasons = append(c.Reasons, admin.Reason{Code: code, Text: fmt.Sprintf(format, args...)})
}

// judge checks whether promoting the standby would lose anything up to the positions in goal.
func (s *standby) judge(ctx context.Context, goal admin.Readiness) *candidate {
	c := &candidate{standby: s, Candidate: admin.Candidate{Address: s.dialer.Address(), Reasons: []admin.Reason{}}}
	switch err := c.look(ctx, max(goal.PrimaryLSN, goal.SpoolLSN)); {
	case err != nil:
		c.add(admin.Unreachable, "it does not answer: %s", protocol.Describe(cmp.Or(errors.Unwrap(err), err)).Message)
	case c.server.SystemID != s.relay.Cluster.Identity().SystemID:
		c.add(admin.Diverged, "it is another database system than the upstream")
	case !c.server.Standby:
		c.add(admin.NotAStandby, "it is a primary")
	default:
		c.checkWAL(goal)
		c.checkFeeds(ctx, goal)
		c.checkSlots()
	}
	c.Ready = len(c.Reasons) == 0
	return c
}

// look waits up to catchUpTimeout for the standby to have WAL up to goal, and then reads its position, history and
// slots.
func (c *candidate) look(ctx context.Context, goal protocol.LSN) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout+catchUpTimeout)
	defer cancel()
	conn, err := c.dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForSlotSync)
	if err != nil {
		return err
	}
	defer conn.Close()
	identity, err := conn.Identify()
	deadline := time.Now().Add(catchUpTimeout)
	for err == nil && conn.Standby() && identity.Flushed < goal && time.Now().Before(deadline) {
		notify.Pause(ctx, catchUpPoll, nil)
		identity, err = conn.Identify()
	}
	c.LSN = identity.Flushed
	if err == nil {
		c.history, err = conn.History(identity.Timeline)
	}
	if err == nil {
		c.server, err = conn.Describe()
	}
	return err
}

func (c *candidate) checkWAL(goal admin.Readiness) {
	if fork := c.relay.Guard.State().Shared(c.history); fork < c.LSN {
		c.add(admin.Diverged, "its WAL is not the relay's from %s on; it needs pg_rewind", fork)
	}
	switch {
	case c.LSN < goal.SpoolLSN && goal.PrimaryLSN == 0:
		c.add(admin.LacksWAL, "it has WAL up to %s, and the relay up to %s; have it stream from the relay, "+
			"after walrelay slot create if its slot was the primary's", c.LSN, goal.SpoolLSN)
	case c.LSN < max(goal.PrimaryLSN, goal.SpoolLSN):
		c.add(admin.LacksWAL, "it has WAL up to %s, and the primary had reached %s",
			c.LSN, max(goal.PrimaryLSN, goal.SpoolLSN))
	}
	view, kept := c.relay.WAL.View(), c.server.Slots[c.relay.Dialer.Name()]
	slotCovers := kept.Position != 0 && !kept.Invalidated && kept.Position <= view.End()
	if view.Started() && view.End() < view.SegmentSize().Floor(c.server.Redo) && !slotCovers {
		c.add(admin.RelayBehind, "the relay has WAL only up to %s, and no slot keeps what follows there", view.End())
	}
}

func (c *candidate) checkFeeds(ctx context.Context, goal admin.Readiness) {
	for _, feed := range c.relay.Feeds.Receiving() {
		users := c.relay.Claims.SlotsOf(feed.ID)
		if len(users) == 0 {
			continue
		}
		kept := c.server.Slots[feed.Slot]
		start, end := feed.Range()
		switch flaw := unusable(kept); {
		case !c.server.Logical:
			c.add(admin.LacksSlot, "the feed %s needs wal_level = logical there", feed.Slot)
		case flaw != "":
			c.add(admin.LacksSlot, "the slot of the feed %s %s%s", feed.Slot, flaw, c.why(feed.Slot))
		case kept.Position > end:
			c.add(admin.LacksSlot, "the slot of the feed %s is at %s there, past the feed's end %s",
				feed.Slot, kept.Position, end)
		case c.LSN < start:
			c.add(admin.LacksWAL, "it has WAL up to %s, and the feed %s begins at %s", c.LSN, feed.Slot, start)
		}
		// Transactions past the standby's WAL matter only if the primary is dead: a live one is still sending that WAL. The
		// search for them starts at the replay position, which unlike c.LSN is always at the end of a record.
		if end <= c.LSN || goal.PrimaryLSN != 0 {
			continue
		}
		first := protocol.MaxLSN
		err := feed.WithLog(func(log *feedlog.Log) (err error) {
			first, err = log.FirstItem(ctx, max(c.server.Replayed, log.View().Start))
			return err
		})
		if first != protocol.MaxLSN || err != nil {
			c.add(admin.LacksChanges,
				"the feed %s has transactions past the standby's WAL, which ends at %s; a promotion sets them aside%s",
				feed.Slot, c.LSN, c.ahead(users))
		}
	}
}

// ahead names the slots whose consumers may have been sent what the standby lacks, as the end of a sentence.
func (c *candidate) ahead(users []protocol.SlotName) string {
	var names []string
	for _, name := range users {
		if info, found := c.relay.Slots.Find(name); found {
			if delivery, _ := info.Queue.Progress(); delivery.Offered > c.LSN {
				names = append(names, string(name))
			}
		}
	}
	if len(names) == 0 {
		return ", and no consumer has been sent any"
	}
	return ", and refuses the consumers that have some: " + strings.Join(names, ", ")
}

// needed returns the primary's slots that the standby must have. A slot that is to be copied has its tenure. One that
// is needed only because a consumer uses it through the relay has an empty tenure.
func (c *candidate) needed(sources upstream.ServerSlots) map[protocol.SlotName]feedback.Tenure {
	tenures := map[protocol.SlotName]feedback.Tenure{}
	for _, info := range c.relay.Slots.List() {
		if info.Phase == feedback.SlotUpstream && info.Logical != nil {
			tenures[info.Name] = ""
		}
	}
	for _, stream := range c.relay.Slots.Streams() {
		if stream.Tunnelled && stream.Logical && !stream.Slot.TableSync() && !sources[stream.Slot].Temporary {
			tenures[stream.Slot] = ""
		}
	}
	for name, source := range sources {
		if c.selects(source, c.server) {
			tenures[name] = feedback.Wanted
		}
	}
	maps.Copy(tenures, c.record.Load().Slots)
	return tenures
}

func (c *candidate) checkSlots() {
	sources := c.primary.remembered()
	tenures := c.needed(sources)
	for _, name := range slices.Sorted(maps.Keys(tenures)) {
		source, kept := sources[name], c.server.Slots[name]
		// A physical slot without a position, or any that is lost already, has nothing to lose.
		nothingToLose := sources != nil && (source.Position == 0 || source.Invalidated) && tenures[name] != ""
		if c.relay.Dialer.Owns(name) || nothingToLose {
			continue
		}
		switch flaw := unusable(kept); {
		case flaw != "":
			c.add(admin.LacksSlot, "the primary's slot %s %s%s", name, flaw, c.why(name))
		case tenures[name] == feedback.Wanted && !kept.Synced && c.server.Major >= 16:
			c.add(admin.LacksSlot, "its slot %s is not a copy of the primary's", name)
		case source.Position != 0 && kept.Position > source.Position && !kept.Synced:
			c.add(admin.LacksSlot, "the primary's slot %s has not passed its copy", name)
		}
	}
}

// unusable says why a standby's slot would be of no use after a promotion, or returns "" if it would be.
func unusable(kept feedback.ServerSlot) string {
	switch {
	case kept.Name == "" || kept.Position == 0:
		return "is missing there"
	case kept.Temporary:
		return "is not persistent there yet"
	case kept.Invalidated:
		return "is invalidated there"
	}
	return ""
}

// why returns what the last cycle said about a slot, as the end of a sentence.
func (c *candidate) why(name protocol.SlotName) string {
	status := c.status.Load()
	note := status.Problem
	if i := slices.IndexFunc(status.Slots, func(s admin.SyncedSlot) bool { return s.Name == name }); i >= 0 && note == "" {
		note = status.Slots[i].Note
	}
	if note == "" {
		return ""
	}
	return ": " + note
}

// isUpstream reports whether the server is the primary that the relay streams from, or did.
func (c *candidate) isUpstream(result admin.Readiness) bool {
	switch {
	case len(c.Reasons) == 0:
		return false
	case c.Reasons[0].Code == admin.NotAStandby:
		return result.PrimaryLSN != 0 && slices.Equal(c.history, c.relay.Guard.State().History)
	}
	return c.Reasons[0].Code == admin.Unreachable && (c.record.Load().Primary || c.Address == c.relay.Dialer.Chosen())
}
