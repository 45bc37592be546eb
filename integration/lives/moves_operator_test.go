package lives

import (
	"fmt"
	"strings"
)

// look has a second client stream each slot while the subscriptions are disabled.
// It asks for other publications, or for the same ones under other settings.
func (g *generator) look() {
	g.disable()
	set, options := g.now().publications, ""
	if g.chance(50) {
		set = g.somePublications()
	}
	if g.chance(50) {
		p := parameters[g.random.IntN(int(parameterCount))]
		options = fmt.Sprintf("-c %s=%s", p.name, pick(g, p.values...))
	}
	g.add(step{
		text:  fmt.Sprintf("look at the slots with the publications %s and the options '%s'", set, options),
		after: g.now(),
		play:  func(l *life) { l.look(set, options) },
	})
}

// party is a server or a relay that a step can restart or crash.
type party interface {
	Start()
	Stop()
	Kill()
}

func (g *generator) restart() {
	name, verb, end := pick(g, "publisher", "relay", "subscribers"), "restart", party.Stop
	if g.chance(50) {
		verb, end = "crash", party.Kill
	}
	g.add(step{text: verb + " the " + name, after: g.now(), renews: name == "subscribers", play: func(l *life) {
		p := map[string]party{"publisher": l.lane.publisher, "relay": l.relay, "subscribers": l.lane.subscriber}[name]
		if name == "relay" && l.step%2 == 0 {
			p = l.hub
		}
		end(p)
		p.Start()
	}})
}

// gate delays the relayed slot for the rest of the history, or pauses or resumes it.
func (g *generator) gate() {
	if g.chance(50) {
		g.togglePause()
		return
	}
	g.steer(g.now(), "set", relayedName, "--delay", pick(g, "100ms", "400ms"))
}

// togglePause pauses or resumes the relayed slot. To resume a paused slot lifts only the pause, and no hold.
func (g *generator) togglePause() {
	next, verb := g.now(), "pause"
	if next.paused {
		verb = "resume"
	}
	next.paused = !next.paused
	g.steer(next, verb, relayedName)
}

// steer adds a step that runs walrelay slot with args.
func (g *generator) steer(next state, args ...string) {
	args = append([]string{"slot"}, args...)
	g.add(step{
		text: "walrelay " + strings.Join(args, " "), after: next, gates: true, play: func(l *life) { l.relay.Run(args...) },
	})
}
