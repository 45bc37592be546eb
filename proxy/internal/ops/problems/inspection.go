package problems

import (
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// Inspection is what package check has found by logging in to the servers and reading the settings' files. That takes
// too long to be done for each status.
type Inspection struct {
	Began    time.Time
	Findings []admin.Finding
}

// reachTopics are the topics of findings that a new connection to the upstream outdates.
var reachTopics = []admin.Topic{admin.TopicConnection, admin.TopicPhysicalLogin}

func inspected(f Facts) (list []admin.Problem) {
	reconnected := f.Status != nil && f.Status.Upstream.Connected() && f.Status.Upstream.Since.After(f.Inspection.Began)
	for _, finding := range f.Inspection.Findings {
		outdated := reconnected && finding.Level == admin.Failure && slices.Contains(reachTopics, finding.Topic)
		if finding.Level == admin.Passed || outdated {
			continue
		}
		list = append(list, admin.Problem{
			Kind: admin.SetupKind(finding.Topic), Level: finding.Level, Server: finding.Server,
			Subject: cmp.Or(finding.Subject, finding.Server, "relay"),
			Cause:   finding.Message, Detail: finding.Detail, Remedy: finding.Hint,
		})
	}
	return list
}

// topics has the topic under which walrelay check shows a kind of problem. Any other kind is shown under TopicRelay.
var topics = map[admin.ProblemKind]admin.Topic{
	admin.KindReloadRefused: admin.TopicSettings, admin.KindRestartPending: admin.TopicSettings,
	admin.KindStaleVerifier: admin.TopicSettings, admin.KindPasswordsExposed: admin.TopicSettings,
	admin.KindCertificateExpiring: admin.TopicCertificate,
	admin.KindSlotLost:            admin.TopicSlots, admin.KindSlotMissing: admin.TopicSlots,
	admin.KindSlotOnUpstream: admin.TopicSlots,
	admin.KindStandInDown:    admin.TopicSynchronous, admin.KindSettingsUnwatched: admin.TopicSynchronous,
}

// Report returns what walrelay check shows: the tests of an inspection that have passed, and a list of problems. The
// findings are grouped by server, in the inspection's order.
func Report(inspection Inspection, list []admin.Problem) admin.Report {
	report, servers := admin.Report{OK: true}, []string{""}
	for _, finding := range inspection.Findings {
		servers = append(servers, finding.Server)
		if finding.Level == admin.Passed {
			report.Findings = append(report.Findings, finding)
		}
	}
	for _, p := range list {
		topic, ofSetup := p.Kind.SetupTopic()
		if !ofSetup {
			topic = cmp.Or(topics[p.Kind], admin.TopicRelay)
		}
		report.OK = report.OK && p.Level != admin.Failure
		report.Findings = append(report.Findings, admin.Finding{
			Level: p.Level, Topic: topic, Kind: p.Kind, Subject: p.Subject, Server: p.Server,
			Message: p.Cause, Detail: p.Detail, Hint: p.Remedy,
		})
	}
	slices.SortStableFunc(report.Findings, func(a, b admin.Finding) int {
		return cmp.Compare(slices.Index(servers, a.Server), slices.Index(servers, b.Server))
	})
	return report
}
