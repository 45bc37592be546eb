package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
)

// node is a row of the tree.
type node struct {
	Kind, Name string
	// Tone shows the state of the node's connection.
	Tone   tone
	Badges []badge
	Facts  []string
	Note   string
	// Lag is nil if the node's lag is not known.
	Lag      *chart
	Children []*node
}

// leaf is a slot, or a consumer without a slot, that may get a place in the tree.
type leaf struct {
	*node
	parent   *node
	who      subject
	progress admin.Progress
}

// worry returns how much a leaf needs an operator. If not all leaves fit into the tree, the most worrying are shown.
func (l leaf) worry() tone {
	worst := max(l.Tone, notable)
	for _, b := range l.Badges {
		worst = max(worst, b.Tone)
	}
	return worst
}

// newTree returns the tree, whose root is the upstream, and the number of leaves that did not fit into it.
func newTree(now *snapshot, past *history) (root *node, hidden int) {
	draw := func(who subject, lag uint64) *chart { return newChart(past.lag(who, now.at), lag) }
	relay := relayNode(now)
	if lag, known := now.UpstreamLag(); known {
		relay.Lag = draw(subject{}, lag)
	}
	root = upstreamNode(now)
	root.Children = append(root.Children, relay)
	for _, standby := range now.Standbys {
		if standby.Address != now.Upstream.Address {
			root.Children = append(root.Children, standbyNode(standby))
		}
	}

	wal, other := walNode(now.Status), &node{Name: "Not served from the spool"}
	feeds := map[protocol.SlotName]*node{}
	relay.Children = []*node{wal}
	for _, feed := range now.Feeds {
		n := feedNode(feed)
		if lag, known := now.FeedLag(feed); known {
			n.Lag = draw(subject{feed: feed.Name}, lag)
		}
		feeds[feed.Name], relay.Children = n, append(relay.Children, n)
	}
	relay.Children = append(relay.Children, other)

	leaves := findLeaves(now, wal, other, feeds)
	hidden = max(0, len(leaves)-maxLeaves)
	slices.SortStableFunc(leaves, func(a, b leaf) int {
		return cmp.Or(cmp.Compare(b.worry(), a.worry()), cmp.Compare(b.progress.LagBytes, a.progress.LagBytes))
	})
	leaves = leaves[:len(leaves)-hidden]
	slices.SortFunc(leaves, func(a, b leaf) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.who.pid, b.who.pid))
	})
	for _, l := range leaves {
		if l.progress.FlushLSN != 0 {
			l.Lag = draw(l.who, l.progress.LagBytes)
			l.Lag.Late = time.Duration(l.progress.Lag).Truncate(time.Second)
		}
		l.parent.Children = append(l.parent.Children, l.node)
	}
	relay.Children = slices.DeleteFunc(relay.Children, func(n *node) bool {
		return len(n.Children) == 0 && (n == other || n == wal && now.Spool.EndLSN == 0)
	})
	return root, hidden
}

func findLeaves(now *snapshot, wal, other *node, feeds map[protocol.SlotName]*node) (leaves []leaf) {
	users := map[protocol.SlotName]*admin.Consumer{}
	for i, c := range now.Consumers {
		users[c.Slot] = &now.Consumers[i]
		if c.Slot == "" {
			n := &node{
				Kind: "consumer", Name: cmp.Or(c.ApplicationName, "unnamed"), Tone: good, Facts: []string{c.Address, "no slot"},
			}
			leaves = append(leaves, leaf{n, wal, subject{pid: c.PID}, c.Progress})
		}
	}
	for _, slot := range now.Slots {
		parent := cmp.Or(feeds[slot.Feed], other)
		if slot.Type == "physical" && slot.State != admin.Tunnelled {
			parent = wal
		}
		leaves = append(leaves, leaf{slotNode(slot, users[slot.Name], now), parent, subject{slot: slot.Name}, slot.Progress})
	}
	return leaves
}

func upstreamNode(now *snapshot) *node {
	u := now.Upstream
	n := &node{Kind: "upstream", Name: u.Address, Tone: bad}
	if u.Connected() {
		n.Tone = good
	}
	n.Badges = []badge{{u.State + " for " + span(now.at.Sub(u.Since)), n.Tone}}
	if now.Spool.Timeline != 0 {
		n.Facts = append(n.Facts, fmt.Sprint("timeline ", now.Spool.Timeline))
	}
	if u.EndLSN != 0 {
		n.Facts = append(n.Facts, "at "+u.EndLSN.String())
	}
	return n
}

func relayNode(now *snapshot) *node {
	n := &node{Kind: "relay", Name: now.Name, Tone: good, Badges: []badge{{"serving", good}}}
	n.Facts = []string{now.Listen, "ack = " + now.Upstream.Ack, plural(len(now.Consumers), "consumer")}
	switch m := now.Mirror; {
	case now.IsMirror() && m.Automatic:
		n.Kind, n.Tone, n.Badges = "mirror", notable, []badge{{"takes over by itself", notable}}
	case now.IsMirror() && m.Complete:
		n.Kind, n.Tone, n.Badges = "mirror", notable, []badge{{"can be promoted", notable}}
	case now.IsMirror():
		n.Kind, n.Tone, n.Badges = "mirror", warning, []badge{{"catching up", warning}}
	case problems.MayServe(now.Status) != nil:
		n.Tone, n.Badges = bad, []badge{{"not serving", bad}}
	case m != nil && m.Peer != "" && !m.Unbacked:
		n.Facts = append(n.Facts, "waits for the mirror "+string(m.Peer))
	}
	return n
}

func standbyNode(standby admin.Standby) *node {
	n := &node{Kind: "standby", Name: standby.Address, Tone: good}
	if standby.State != "standby" {
		n.Tone, n.Badges = warning, []badge{{standby.State, warning}}
	}
	if standby.State == "primary" {
		n.Kind, n.Tone, n.Badges = "primary", notable, nil
	}
	ready := 0
	for _, slot := range standby.Slots {
		if slot.State == "ready" {
			ready++
		}
	}
	if len(standby.Slots) > 0 {
		n.Facts = []string{fmt.Sprintf("%d of %s ready", ready, plural(len(standby.Slots), "slot")), "sync " + standby.Sync}
	}
	return n
}

func walNode(s admin.Status) *node {
	facts := []string{fmt.Sprintf("%s to %s", s.Spool.StartLSN, s.Spool.EndLSN), size(s.WALSize())}
	if s.Spool.EndLSN == 0 {
		facts[0] = "no WAL"
	}
	n := &node{Kind: "physical", Name: "WAL", Tone: warning, Facts: facts}
	if s.Upstream.Connected() {
		n.Tone = good
	}
	return n
}

func feedNode(feed admin.Feed) *node {
	n := &node{Kind: "feed", Name: string(feed.Name), Tone: feedTone(feed), Note: feed.Note}
	n.Facts = []string{feed.Database + ": " + feed.Content(", "), size(feed.SizeBytes)}
	if n.Tone != good {
		n.Badges = []badge{{words(feed.State), n.Tone}}
	}
	return n
}

func feedTone(feed admin.Feed) tone {
	switch feed.State {
	case "streaming":
		return good
	case "failed", "paused":
		return bad
	case "connecting", "parked", "set_aside":
		return warning
	}
	return plain
}

func slotNode(slot admin.Slot, user *admin.Consumer, now *snapshot) *node {
	n := &node{Kind: "slot", Name: string(slot.Name), Note: slot.Note}
	switch {
	case user != nil:
		n.Tone, n.Facts = good, []string{cmp.Or(user.ApplicationName, "unnamed"), user.Address}
	case slot.Active:
		n.Tone = good
	case slot.State == admin.Mirrored || slot.State == admin.Promoted || slot.State == admin.Tunnelled:
	case slot.InactiveSince.IsZero():
		n.Tone, n.Facts = warning, []string{"no consumer"}
	default:
		n.Tone, n.Facts = warning, []string{"no consumer for " + span(now.at.Sub(slot.InactiveSince))}
	}
	if slot.State == admin.Invalidated || slot.State == admin.Forked || slot.State == admin.Held {
		n.Tone, n.Badges = bad, []badge{{words(slot.State), bad}}
	} else if slot.State != admin.Owned {
		n.Badges = []badge{{words(slot.State), plain}}
	}
	if slot.Temporary {
		n.Badges = append(n.Badges, badge{"temporary", plain})
	}
	if state, closed := gateBadge(slot.Gate); closed {
		n.Badges = append(n.Badges, state)
	}
	if parallel := slot.Parallel; parallel != nil && parallel.State == string(feedback.ApplyParallel) {
		n.Badges = append(n.Badges, badge{fmt.Sprint(parallel.Workers, " workers"), plain})
	}
	if slot.Resent != nil {
		n.Badges = append(n.Badges, badge{"failing", warning})
	}
	if now.Oldest.Xmin != 0 && now.Oldest.XminHolder == n.Name {
		n.Badges = append(n.Badges, badge{"oldest xmin", notable})
	}
	return n
}
