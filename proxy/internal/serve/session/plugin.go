package session

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// asked is what a client asks of its slot's output plugin.
type asked struct {
	protocol.OutputOptions
	// omit is zero for pgoutput.
	omit protocol.Omissions
}

// readOptions reads a stream's options as its slot's plugin does. A stream does not name the plugin. No other one
// accepts the options of pgoutput, so the upstream is asked only if they are not those.
func (s *session) readOptions(ctx context.Context, command protocol.StartLogical) (a asked, err error) {
	a.OutputOptions, err = protocol.ParseOutputOptions(command.Options, s.majorVersion())
	var plugin protocol.Plugin
	switch info, here := s.Slots.Find(command.Slot); {
	case here && info.Logical != nil:
		plugin = info.Logical.Plugin
	case !here && err != nil && s.Attacher.CheckTakeOver(command.Slot) == nil:
		var unknown error
		plugin, unknown = s.Mover.PluginOf(ctx, command.Slot, s.target.Database)
		if unknown != nil {
			return asked{}, unknown
		}
	}
	if plugin.Opaque() {
		a = asked{}
		a.Selection, a.omit, err = protocol.ParsePluginOptions(plugin, command.Options, s.majorVersion())
	}
	return a, err
}

// describeFor is describe, for a stream of a plugin. What the login found out about an opaque plugin may be outdated,
// since it tries only those that have a slot.
func (s *session) describeFor(ctx context.Context, plugin protocol.Plugin) (auth.Session, error) {
	if plugin.Opaque() && s.tunnel.Open() && !slices.Contains(s.begun.OpaquePlugins, plugin) {
		if err := s.confirmAgain(ctx); err != nil {
			return auth.Session{}, err
		}
	}
	return s.describe(ctx)
}

// checkHoldRules refuses a stream whose hold rules cannot be applied.
func checkHoldRules(lease *slots.Lease, plugin protocol.Plugin) error {
	if plugin.Opaque() && len(lease.Gate().Policy().Hold) > 0 {
		return feedback.HoldRulesNeedRows(lease.Gate().Slot, plugin)
	}
	return nil
}
