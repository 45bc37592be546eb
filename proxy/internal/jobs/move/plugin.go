package move

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// PluginOf returns the plugin of the upstream's slot in a database. That is zero for a slot that does not exist, or has
// a plugin that no feed can have. If the upstream does not tell, the error is a slots.StaysError.
func (m *Mover) PluginOf(ctx context.Context, name protocol.SlotName, database string) (protocol.Plugin, error) {
	conn, err := m.Control.Logical(ctx, catalog.FeedKey{Database: database})
	if err != nil {
		return protocol.Pgoutput, slots.Stays(feedback.StayNoLogin, err)
	}
	defer conn.Close()
	slot, err := conn.InspectLogicalSlot(name)
	if err != nil {
		return protocol.Pgoutput, slots.Stays(feedback.StayUnusable, err)
	}
	return slot.Plugin, nil
}

// checkOptions returns a slots.StaysError if an opaque plugin refuses the options of a new feed, whose upstream slot is
// on a server. The consumer then gets the plugin's own error through the tunnel.
func checkOptions(ctx context.Context, conn *upstream.Conn, feed *feeds.Feed) error {
	if !feed.Key().Plugin.Opaque() {
		return nil
	}
	err := conn.CheckPluginOptions(ctx, feed.Slot, feed.Key().Selection)
	if code := protocol.CodeOf(err); !code.Transient() {
		return slots.Stays(feedback.StayOptions, err)
	}
	return err
}

// selectionFor returns what to decode for an adopted slot of a plugin. last is the selection of the slot's last
// tunnelled stream, or zero.
func selectionFor(
	plugin protocol.Plugin, adoption admin.Adoption, facts feedback.Adopting, last protocol.Selection,
) (protocol.Selection, error) {
	switch {
	case plugin.Opaque() && len(adoption.Publications) > 0:
		return protocol.Selection{}, protocol.Errorf(protocol.InvalidParameterValue,
			"the slot's output plugin is %s, which has no publications", plugin).WithHint("Name its options with --option.")
	case plugin.Opaque():
		return feedback.AdoptingOpaque{
			Plugin: plugin, Named: adoption.PluginOptions(), Defaults: adoption.NoOptions, Last: last,
		}.Selection()
	case adoption.HasOptions():
		return protocol.Selection{}, protocol.Errorf(protocol.InvalidParameterValue,
			"the slot's output plugin is pgoutput, for which the relay chooses the options").
			WithHint("Name its publications with --publication.")
	}
	return facts.Selection()
}

// adoptedFor names the selection of a key in the audit log.
func adoptedFor(key catalog.FeedKey) string {
	if key.Plugin.Opaque() {
		return key.PluginAndOptions()
	}
	return "the publications " + key.PublicationNames()
}
