package check

import (
	"cmp"
	"fmt"
	"strings"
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
		if promoted := s.Mirror != nil && s.Mirror.Generation > 0; s.Name != string(f.Config.Name) && !promoted {
			findings = append(findings, found(admin.Failure, topic,
				fmt.Sprintf("the data directory belongs to the relay named %q, not %q", s.Name, f.Config.Name),
				"Keep the name, or use another directory."))
		}
		if problem := s.Settings.Problem; problem != nil {
			findings = append(findings, foundError(admin.Warning, topic,
				fmt.Errorf("the last reload was refused: %w", problem), "Correct that, and reload."))
		}
		if keys := s.Settings.PendingRestart; len(keys) > 0 {
			findings = append(findings, found(admin.Warning, topic,
				"changes are not in force yet: "+strings.Join(keys, ", "), "Restart the relay."))
		}
		if ends := s.Settings.CertificateExpires; !ends.IsZero() && ends.Before(f.now.Add(expiryNotice)) {
			findings = append(findings, found(failureIf(ends.Before(f.now)), admin.TopicCertificate,
				"the certificate that the running relay shows is valid only until "+date(ends),
				"Renew tls.cert_file, and have the relay reload it."))
		}
	}
	if len(findings) == 0 {
		findings = append(findings, passed(topic, "the settings are valid"))
	}
	for _, err := range f.unbound {
		findings = append(findings,
			foundError(admin.Failure, admin.TopicListen, err, "Stop what listens there, or choose another address."))
	}
	return findings
}

// judgeRelay turns the problems in the running relay's status into findings.
func (f *facts) judgeRelay() (findings []admin.Finding) {
	const topic = admin.TopicRelay
	if f.Status == nil {
		return nil
	}
	switch u := f.Status.Upstream; {
	case u.Problem != nil:
		findings = append(findings, foundError(admin.Failure, topic, fmt.Errorf("the relay is %s: %w", u.State, u.Problem),
			"It keeps trying, and meanwhile serves what it has. See the other findings."))
	case u.State == "connecting":
		findings = append(findings, found(admin.Warning, topic, "the relay is still connecting", "Check again in a moment."))
	default:
		findings = append(findings, passed(topic, "the relay is running, and its upstream state is %s", u.State))
	}
	if warning := f.Status.Upstream.Warning; warning != "" {
		findings = append(findings, found(admin.Warning, topic, warning, "See walrelay status."))
	}
	for _, feed := range f.feeds() {
		if feed.Problem != nil {
			findings = append(findings, foundError(failureIf(feed.State == "failed" || feed.State == "paused"), topic,
				fmt.Errorf("feed %s is not streaming: %w", feed.Name, feed.Problem), "See walrelay feed list."))
		}
	}
	for _, d := range f.Status.Spool.Damage {
		part := cmp.Or(string(d.Feed), "the spool's WAL")
		findings = append(findings, found(admin.Failure, topic,
			fmt.Sprintf("%s is damaged from %s to %s: %s", part, d.StartLSN, d.EndLSN, d.Cause),
			"Check the disk, and see walrelay status."))
	}
	return findings
}

func (f *facts) judgeMirror() (findings []admin.Finding) {
	if f.first != nil {
		// A stopped relay may be a promoted mirror, which no longer needs the first relay, so it gets only a warning.
		level := failureIf(f.Status != nil || f.directory.fresh)
		findings = append(findings, foundError(level, admin.TopicConnection, fmt.Errorf("mirror.of: %w", f.first),
			"It must lead to the first relay, as that relay's own role."))
	}
	if f.Status == nil || f.Status.Mirror == nil {
		return findings
	}
	switch m := f.Status.Mirror; {
	case m.Problem != "":
		findings = append(findings, found(admin.Warning, admin.TopicRelay, m.Problem, "See walrelay status on both relays."))
	case f.mirror() && !m.Complete:
		findings = append(findings, found(admin.Warning, admin.TopicRelay,
			"the mirror has not caught up", "Wait for that before you rely on it."))
	case !f.mirror() && m.Peer != "" && !m.Connected:
		findings = append(findings, found(admin.Warning, admin.TopicRelay,
			fmt.Sprintf("acknowledgements wait for the mirror %q, which is not connected", m.Peer),
			"Start it, or restart this relay without mirror.wait_for."))
	}
	return findings
}

func date(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 MST") }
