package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// certificateNotice is how long before a certificate expires the page warns. The alert rules use the same time.
const certificateNotice = 14 * 24 * time.Hour

type problem struct {
	Tone                           tone
	Subject, Message, Detail, Hint string
}

type problems []problem

// findProblems lists the problems in a snapshot, the worst first.
func findProblems(now *snapshot) []problem {
	var p problems
	if err := mayServe(now.Status); err != nil && !isMirror(now.Status) {
		p.add(bad, "relay", "consumers are refused: "+err.Error())
	}
	p.upstream(now.Upstream)
	p.damage(now.Spool.Damage)
	for _, feed := range now.Feeds {
		p.feed(feed)
	}
	p.settings(now.Settings, now.at)
	p.failover(now.Status)
	for _, slot := range now.Slots {
		p.slot(slot)
	}
	slices.SortStableFunc(p, func(a, b problem) int { return cmp.Compare(b.Tone, a.Tone) })
	return p
}

// add appends a problem, unless message is empty.
func (p *problems) add(level tone, subject, message string) {
	if message != "" {
		*p = append(*p, problem{Tone: level, Subject: subject, Message: message})
	}
}

func (p *problems) addError(level tone, subject string, err *protocol.Error) {
	*p = append(*p, problem{level, subject, err.Message, err.Detail, err.Hint})
}

func (p *problems) upstream(u admin.Upstream) {
	if u.Problem != nil {
		p.addError(bad, "upstream", u.Problem)
	} else if !connected(u) {
		p.add(warning, "upstream", "not streaming: "+u.State)
	}
	p.add(warning, "upstream", u.Warning)
}

func (p *problems) damage(list []admin.Damage) {
	for _, d := range list {
		message := fmt.Sprintf("%s is damaged from %s to %s", cmp.Or(string(d.Feed), "WAL"), d.StartLSN, d.EndLSN)
		*p = append(*p, problem{bad, "spool", message, d.Cause, d.Note})
	}
}

func (p *problems) feed(feed admin.Feed) {
	subject := "feed " + string(feed.Name)
	switch level := max(feedTone(feed), warning); {
	case feed.Problem != nil:
		p.addError(level, subject, feed.Problem)
	case feed.State == "paused":
		p.add(level, subject, "the spool is full")
	case feed.State == "failed" || feed.State == "set_aside":
		p.add(level, subject, cmp.Or(feed.Note, words(feed.State)))
	}
	p.add(warning, subject, feed.Warning)
}

func (p *problems) settings(s admin.Settings, now time.Time) {
	if s.Problem != nil {
		message := "the last reload was refused: " + s.Problem.Message
		*p = append(*p, problem{warning, "settings", message, s.Problem.Detail, s.Problem.Hint})
	}
	if len(s.PendingRestart) > 0 {
		p.add(warning, "settings", "only a restart applies "+strings.Join(s.PendingRestart, ", "))
	}
	switch left := s.CertificateExpires.Sub(now); {
	case s.CertificateExpires.IsZero():
	case left <= 0:
		p.add(bad, "certificate", "expired "+span(now.Sub(s.CertificateExpires))+" ago")
	case left < certificateNotice:
		p.add(warning, "certificate", "expires in "+span(left))
	}
}

func (p *problems) failover(s admin.Status) {
	if s.Guard != nil {
		p.add(warning, "failover guard", s.Guard.Problem)
	}
	if m := s.Mirror; m != nil {
		p.add(warning, "mirror", m.Problem)
		if m.Problem == "" && m.Peer != "" && !m.Connected {
			p.add(bad, "mirror", string(m.Peer)+" is not connected")
		}
	}
	for _, standby := range s.Standbys {
		subject := "standby " + standby.Address
		p.add(warning, subject, standby.Problem)
		for _, slot := range standby.Slots {
			if slot.State == "blocked" {
				message := fmt.Sprintf("its copy of %s is blocked", slot.Name)
				*p = append(*p, problem{Tone: warning, Subject: subject, Message: message, Detail: slot.Note})
			}
		}
	}
}

func (p *problems) slot(slot admin.Slot) {
	subject := "slot " + string(slot.Name)
	if lost(slot) {
		message := "it is " + words(slot.State) + ", and cannot be streamed from"
		*p = append(*p, problem{Tone: bad, Subject: subject, Message: message, Detail: slot.Note})
	}
	if slot.Gate != nil && slot.Gate.Hold != nil {
		hold := slot.Gate.Hold
		message := fmt.Sprintf("held before %s", hold.Ref)
		*p = append(*p, problem{warning, subject, message, hold.Cause, "Look at it with walrelay queue show."})
	}
	if resent := slot.Resent; resent != nil {
		p.add(warning, subject,
			fmt.Sprintf("its consumer has asked for %s %d times, and seems to fail on it", resent.Ref, resent.Times))
	}
}

func lost(slot admin.Slot) bool { return slot.State == admin.Invalidated || slot.State == admin.Forked }
