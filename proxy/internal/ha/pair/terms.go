package pair

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
)

// terms say whom the relay waits for. They are immutable.
type terms struct {
	// mirror is the named mirror: the one whose permit binds the relay, or else the one in mirror.wait_for.
	mirror protocol.SlotName
	// waits says that acknowledgements and changes wait for it.
	waits  bool
	permit feedback.Permit
}

// Apply takes in reloaded settings. A mirror that has a permit is waited for until that is withdrawn.
func (p *Pair) Apply(settings config.Mirror) error {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	if settings.WaitFor != p.settings.WaitFor {
		if err := p.putAhead(true); err != nil {
			return err
		}
	}
	p.settings = settings
	p.publishTerms()
	return nil
}

// publishTerms brings the terms in line with the role and the settings. The caller has roleMu.
func (p *Pair) publishTerms() {
	next := &terms{mirror: p.settings.WaitFor, permit: p.role.Permit}
	next.waits = next.mirror != "" && !p.role.Unbacked
	if next.permit.Binds() {
		next.mirror, next.waits = next.permit.Mirror, true
	}
	defer p.moved.Fire()
	p.mu.Lock()
	defer p.mu.Unlock()
	switch before := p.terms.Swap(next); {
	case before.mirror != next.mirror:
		p.copy = p.noProgress()
	case next.waits && !before.waits:
		p.copy.walFloor = p.wal.View().End()
		if p.copy.wal < p.copy.walFloor {
			p.copy.wal = 0
		}
	}
}

// Terms returns whether the relay names a mirror, and the permit that this mirror may hold once it has caught up with
// what the relay has after the call.
func (p *Pair) Terms(mirror protocol.SlotName) (named bool, permit feedback.Permit) {
	terms := p.terms.Load()
	named = mirror == terms.mirror
	if named && terms.permit.Binds() && terms.permit.Issued {
		permit = terms.permit
	}
	return named, permit
}
