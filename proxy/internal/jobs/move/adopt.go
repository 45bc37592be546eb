package move

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Adopt begins the takeover of a slot whose consumer is away. From then on it is a takeover like any other, so the
// original is dropped only once the relay can stand in for it, and not if it has moved.
func (m *Mover) Adopt(ctx context.Context, by audit.Actor, name protocol.SlotName, adoption admin.Adoption) error {
	if err := name.Validate(); err != nil {
		return err
	}
	unlock, err := m.Slots.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	if err := m.checkAdoptable(name); err != nil {
		return err
	}
	original, horizon, err := m.readOriginal(ctx, name)
	switch {
	case err != nil:
		return err
	case original.Plugin != "":
		return m.adoptLogical(ctx, by, original, adoption)
	case len(adoption.Publications) > 0 || len(adoption.Settings) > 0 || adoption.HasOptions():
		return protocol.Errorf(protocol.InvalidParameterValue,
			"replication slot %q is physical, so it has no publications, options or settings", name)
	}
	return m.adoptPhysical(ctx, by, original, horizon)
}

func cannotAdopt(name protocol.SlotName, cause string) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot adopt replication slot %q: %s", name, cause)
}

// checkAdoptable goes by what the relay itself knows of a slot. A physical slot whose consumer left in mid-takeover can
// be adopted, since that takeover would wait for the consumer.
func (m *Mover) checkAdoptable(name protocol.SlotName) error {
	info := m.Slots.Describe(name)
	switch {
	case m.Names.Owns(name):
		return slots.OwnSlot(name)
	case name.TableSync():
		return cannotAdopt(name, "it serves a table's initial copy")
	case info.User != nil || m.Moves.Tunnel(name) != nil:
		return cannotAdopt(name, "its consumer is streaming through the relay")
	case info.Phase == feedback.SlotAbsent, info.Phase == feedback.SlotUpstream:
		return nil
	// A takeover whose namesake the relay moves does not wait for the consumer.
	case info.Phase == feedback.SlotTakingOver && info.Logical == nil && !info.Namesake.Followed:
		return nil
	case info.Phase == feedback.SlotReleased, info.Phase == feedback.SlotForwarded:
		return cannotAdopt(name, "it was released").
			WithHint("To take it back, run walrelay slot drop %s first. That leaves the upstream's slot as it is.", name)
	case info.Phase == feedback.SlotDropping:
		return cannotAdopt(name, "it is being dropped")
	}
	return cannotAdopt(name, "the relay has a slot of that name already")
}

// readOriginal returns the upstream's slot and its xmins, unless that slot cannot be adopted.
func (m *Mover) readOriginal(
	ctx context.Context, name protocol.SlotName,
) (original feedback.ServerSlot, horizon protocol.Horizon, err error) {
	conn, err := m.dialForSQL(ctx)
	if err != nil {
		return original, horizon, err
	}
	defer conn.Close()
	all, err := conn.Slots()
	original, exists := all[name]
	switch cause := feedback.WhyNotAdopt(original); {
	case err != nil:
		return original, horizon, err
	case !exists:
		return original, horizon, slots.Missing(name)
	case cause != "":
		return original, horizon, cannotAdopt(name, cause)
	}
	horizon, err = conn.HorizonOf(original)
	return original, horizon, err
}

func (m *Mover) adoptLogical(
	ctx context.Context, by audit.Actor, original feedback.ServerSlot, adoption admin.Adoption,
) error {
	name := original.Name
	if _, here := m.Slots.Find(name); here {
		return cannotAdopt(name, "the relay has a physical slot of that name")
	}
	key, err := m.keyFor(ctx, original, adoption)
	if err != nil {
		return err
	}
	err = m.takeOverLogical(ctx, takeover{name: name, key: key, adopter: &by})
	if stays, is := errors.AsType[slots.StaysError](err); is {
		return cannotAdopt(name, stays.Cause())
	}
	return err
}

// keyFor returns the key under which the absent consumer of a logical slot is expected to stream. Should it ask for
// another, that is a change of key, which decodes the backlog again or holds the slot.
func (m *Mover) keyFor(
	ctx context.Context, original feedback.ServerSlot, adoption admin.Adoption,
) (key catalog.FeedKey, err error) {
	facts, settings := feedback.Adopting{Named: adoption.Publications}, feedback.SubscriberSettings()
	plugin, _ := protocol.PluginNamed(original.Plugin)
	if plugin.Opaque() {
		settings = map[string]string{"search_path": ""} // As pg_recvlogical has.
	}
	var last protocol.Selection
	stay := m.Slots.Record(original.Name).Stay
	if stay != nil && stay.Key != nil && stay.Key.Database == original.Database {
		last, facts.Last = stay.Key.Selection, stay.Key.Publications
		maps.Copy(settings, stay.Key.Settings)
	}
	for name, value := range adoption.Settings {
		if !slices.Contains(feedback.ShapingSettings, strings.ToLower(name)) {
			return key, protocol.Errorf(protocol.InvalidParameterValue, "the setting %q does not shape a feed", name).
				WithHint("Those that do are %s.", strings.Join(feedback.ShapingSettings, ", "))
		}
		settings[strings.ToLower(name)] = value
	}
	key.Database = original.Database
	conn, err := m.Control.Logical(ctx, key)
	if err != nil {
		return key, err
	}
	defer conn.Close()
	if key.Settings, err = conn.SettingsAfter(settings); err != nil {
		return key, err
	}
	if facts.Existing, err = conn.PublicationNames(); err != nil {
		return key, err
	}
	if key.Selection, err = selectionFor(plugin, adoption, facts, last); err != nil {
		return key, err
	}
	texts := slices.Concat([]string{key.Database}, key.Publications, slices.Collect(maps.Values(key.Settings)))
	texts = slices.AppendSeq(texts, maps.Values(key.PluginOptions))
	if !utf8.ValidString(strings.Join(texts, " ")) { // The catalog could not store the key.
		return key, cannotAdopt(original.Name, "a slot in the relay needs names and settings that are valid UTF-8")
	}
	return key, nil
}
