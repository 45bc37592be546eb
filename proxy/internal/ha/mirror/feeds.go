package mirror

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
)

// reconcile gives each feed in the catalog a log on the feed's history, and removes all other logs. If st is not nil,
// it also begins a log anew if the first relay has trimmed past the log's end: no slot needs what lies between.
func (m *Mirror) reconcile(st *state) error {
	records, err := m.spool.Catalog().Feeds()
	if err != nil || m.role.State == feedback.RoleReturning { // The logs of its own time as a first relay stay closed.
		return err
	}
	records = slices.DeleteFunc(records, func(f catalog.Feed) bool { return f.Begin == 0 })
	if err := descriptors.CheckSpool(descriptors.Limit(), len(records)); err != nil {
		return err
	}
	serving := slices.DeleteFunc(slices.Clone(records), func(f catalog.Feed) bool {
		return f.Phase == feedback.FeedSetAside
	})
	if err := memory.CheckFeeds(m.memory, feedback.MemoryUsers{Feeds: len(serving)}); err != nil {
		return err
	}
	histories := map[feedback.FeedID]protocol.History{}
	// The newest feed comes first, so that a feed that was set aside has a log before its origin is cut.
	for _, record := range slices.Backward(records) {
		var start protocol.LSN
		if st != nil {
			start = st.Feeds[record.ID].Start
		}
		if err := m.reconcileFeed(record, start, records); err != nil {
			return err
		}
		if c := m.copies[record.ID]; c.regroupings != record.Regroupings() {
			c.halt()
			c.regroupings = record.Regroupings()
		}
		histories[record.ID] = record.History
	}
	for id := range m.copies {
		if histories[id] == nil {
			if err := m.discard(id); err != nil {
				return err
			}
		}
	}
	if maps.EqualFunc(histories, m.role.Copy.Histories, slices.Equal) {
		return nil
	}
	return m.editCopy(func(c *catalog.Copy) { c.Histories = histories })
}

// reconcileFeed keeps, cuts back or begins anew the log of one feed. The first relay's log begins at start.
func (m *Mirror) reconcileFeed(record catalog.Feed, start protocol.LSN, all []catalog.Feed) (err error) {
	ours, c := m.role.Copy.Histories[record.ID], m.copies[record.ID]
	if c == nil && ours != nil {
		c = &feedCopy{selection: record.Key.Selection}
		c.log, err = m.spool.FeedLogs().Create(record)
		if err != nil {
			return err
		}
		m.copies[record.ID] = c
	}
	if fork := ours.Fork(record.History); ours != nil && start <= c.log.View().End && fork >= c.log.View().Start {
		if fork == protocol.MaxLSN {
			return nil
		}
		c.halt()
		if err := m.setAside(c, record.Key, ours, fork, all); err != nil {
			return err
		}
		return c.log.Cut(fork)
	}
	// The upstream keeps the changes of a feed that is new to both relays until the mirror has them. For any other feed,
	// the mirror must record that it lacks a part before the log goes, or a crash would leave it fit for promotion.
	if start > record.Begin {
		if err := m.fallBehind(); err != nil {
			return err
		}
	}
	if err := m.discard(record.ID); err != nil {
		return err
	}
	record.Begin, c = max(record.Begin, start), &feedCopy{selection: record.Key.Selection}
	c.log, err = m.spool.FeedLogs().Create(record)
	if err != nil {
		return err
	}
	m.copies[record.ID] = c
	if err := c.log.Pin(); err != nil {
		return err
	}
	// The history is stored at once. Otherwise a crash would begin the log anew, and lose what is set aside in it next.
	return m.editCopy(func(c *catalog.Copy) {
		histories := map[feedback.FeedID]protocol.History{}
		maps.Copy(histories, c.Histories)
		histories[record.ID], c.Histories = record.History, histories
	})
}

// setAside copies what a log has past a fork into the feed that the first relay has set aside for those items.
// The first relay may be lost at any moment, so the mirror does not wait to get them from there.
func (m *Mirror) setAside(
	from *feedCopy, key catalog.FeedKey, history protocol.History, fork protocol.LSN, all []catalog.Feed,
) error {
	for _, record := range all {
		aside := m.copies[record.ID]
		if record.Phase != feedback.FeedSetAside || aside == nil || record.Begin != fork ||
			!record.Key.Equal(key) || !slices.Equal(record.History, history) {
			continue
		}
		aside.halt()
		if aside.log.View().End < from.log.View().End {
			// A promotion must not cut this short, since the items may exist nowhere else.
			return from.log.CopyTo(context.Background(), aside.log)
		}
	}
	return nil
}

// Refetch cuts a feed's log back to its damage, so that the first relay sends the rest again. Until it has, the mirror
// is not complete. Nothing is cut unless the first relay is connected, and knows of no damage to its own log.
func (m *Mirror) Refetch(d damage.Range) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.copies[d.Feed]
	theirs, known := m.last.Feeds[d.Feed]
	switch {
	case c == nil || !known || !m.greeted.Load() || m.dialer.silence() >= pair.GoneAfter:
		return errors.New("the first relay is not connected")
	case slices.Contains(m.last.Damaged, d.Feed):
		return errors.New("the first relay's log of the feed is damaged too")
	case theirs.Start >= d.To:
		return c.log.Trim(theirs.Start)
	}
	if err := m.fallBehind(); err != nil {
		return err
	}
	c.halt()
	return c.log.CutDamage(d, max(d.From, theirs.Start))
}

// discard removes a feed's log, if there is one.
func (m *Mirror) discard(id feedback.FeedID) (err error) {
	if c := m.copies[id]; c != nil {
		c.halt()
		err = c.log.Close()
		delete(m.copies, id)
	}
	return errors.Join(err, m.spool.FeedLogs().Remove(id))
}

// closeCopies ends the feeds' streams, and closes their logs.
func (m *Mirror) closeCopies() (err error) {
	for id, c := range m.copies {
		c.halt()
		err = errors.Join(err, c.log.Close())
		delete(m.copies, id)
	}
	return err
}
