package check

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

func (f *facts) judgeSettings() (findings []admin.Finding) {
	const topic = admin.TopicSettings
	if f.Invalid != nil {
		findings = append(findings,
			foundError(admin.Failure, topic, f.Invalid, "Correct that; the relay does not start with it."))
	}
	if s := f.Status; s != nil {
		// In a pair the names can go with the roles.
		renamed := s.Mirror != nil && (s.Mirror.Generation > 0 || s.Mirror.Peer == f.Config.Name || f.Config.Mirror.Shared())
		if s.Name != string(f.Config.Name) && !renamed {
			findings = append(findings, found(admin.Failure, topic,
				fmt.Sprintf("the data directory belongs to the relay named %q, not %q", s.Name, f.Config.Name),
				"Keep the name, or use another directory."))
		}
	}
	if len(findings) == 0 {
		findings = append(findings, passed(topic, "the settings are valid"))
	}
	if upstream := f.Config.Upstream; upstream.Share && !upstream.Physical {
		findings = append(findings, passed(topic, "without WAL, consumers with different publications share a feed "+
			"only in a database that has the event trigger; walrelay check --trigger-sql prints it"))
	}
	for _, err := range f.unbound {
		findings = append(findings,
			foundError(admin.Failure, admin.TopicListen, err, "Stop what listens there, or choose another address."))
	}
	return findings
}

// judgeRelay notes that the running relay has its upstream. If it has not, package problems says so.
func (f *facts) judgeRelay() []admin.Finding {
	if f.Status == nil || !f.Status.Upstream.Connected() {
		return nil
	}
	return []admin.Finding{
		passed(admin.TopicRelay, "the relay is running, and its upstream state is %s", f.Status.Upstream.State),
	}
}

func (f *facts) judgeMirror() (findings []admin.Finding) {
	if f.first != nil {
		// A stopped relay may be a promoted mirror, which no longer needs the first relay, so it gets only a warning.
		level := failureIf(f.Status != nil || f.directory.fresh)
		findings = append(findings, foundError(level, admin.TopicConnection, fmt.Errorf("mirror.of: %w", f.first),
			"It must lead to the first relay, as that relay's own role."))
	}
	return findings
}

func date(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 MST") }
