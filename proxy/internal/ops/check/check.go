// Package check inspects a relay's set-up: its settings, their files, and the servers that they name. Its findings go
// into the list of package problems, which alone judges the state of a running relay.
//
// It first gathers facts, which changes nothing on disk or on any server. Judging them does no I/O.
package check

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Subject is what is to be checked.
type Subject struct {
	// Config has the settings to check. If its DataDir is empty, no data directory is checked.
	Config *config.Config
	// Invalid is why the relay would refuse those settings, if it would.
	Invalid error
	// Dialer connects to the upstream, and First to the relay that mirror.of names. Either may be nil.
	Dialer, First *upstream.Dialer
	// Status is the status of the relay that runs in the data directory, or nil if none answers.
	Status *admin.Status
	// PasswordFiles are the paths of the files with passwords that the settings lead to. Only Run uses them.
	PasswordFiles []string
}

// facts are everything that the check gathers before it judges.
type facts struct {
	Subject
	now       time.Time
	directory directory
	// openFiles is the limit on file descriptors, or zero if that is not known.
	openFiles int
	// unbound has an error for each address that the relay could not listen on.
	unbound []error
	bundles []bundle
	// servers has the upstream, and then the other hosts of its connection string.
	servers []server
	// first is the error of a login to the first relay, if one was tried and failed.
	first error
}

// Run returns the report on settings that are not those of a running relay, or need not be. If a relay runs in the data
// directory, the report has that relay's problems too, apart from those of its own set-up.
func Run(ctx context.Context, subject Subject) admin.Report {
	inspection := Inspect(ctx, subject)
	list := problems.Judge(problems.Facts{
		Now: time.Now(), Inspection: inspection, PasswordFiles: problems.StatPasswordFiles(subject.PasswordFiles),
	})
	if subject.Status != nil {
		for _, p := range subject.Status.Problems {
			if _, ofSetup := p.Kind.SetupTopic(); !ofSetup && p.Kind != admin.KindPasswordsExposed {
				list = append(list, p)
			}
		}
	}
	return problems.Report(inspection, list)
}

// Inspect gathers the facts about a subject's set-up, and returns its findings.
func Inspect(ctx context.Context, subject Subject) problems.Inspection {
	f := facts{Subject: subject, now: time.Now(), bundles: readBundles(ctx, subject), openFiles: descriptors.Limit()}
	if subject.Config.DataDir != "" {
		f.directory = inspectDirectory(subject.Config.DataDir)
	}
	if subject.Status == nil {
		f.unbound = tryAddresses(ctx, subject.Config.Listen, subject.Config.HTTP)
	}
	var probes sync.WaitGroup
	if subject.Dialer != nil {
		probes.Go(func() { f.servers = f.probeHosts(ctx) })
	}
	// With shared settings, a relay that is not running may as well start as the first.
	if subject.First != nil && f.mirror() && (f.Status != nil || !f.Config.Mirror.Shared()) {
		probes.Go(func() { f.first = tryLogin(ctx, subject.First) })
	}
	probes.Wait()
	return problems.Inspection{Began: f.now, Findings: f.judge()}
}

func (f *facts) judge() []admin.Finding {
	findings := slices.Concat(f.judgeSettings(), f.judgeDirectory(), f.judgeDescriptors(), f.judgeRelay())
	for _, b := range f.bundles {
		findings = append(findings, b.judge(f.now)...)
	}
	findings = append(findings, f.judgeMirror()...)
	for i, s := range f.servers {
		for _, finding := range f.judgeServer(s, i == 0) {
			finding.Server = s.address
			// A fault of another host matters only after a failover.
			if i > 0 && finding.Level == admin.Failure {
				finding.Level = admin.Warning
			}
			findings = append(findings, finding)
		}
	}
	return findings
}

// mirror reports whether the relay is, or will start as, a mirror that is not promoted.
func (s Subject) mirror() bool {
	if s.Status != nil {
		return s.Status.IsMirror()
	}
	return s.Config.Mirror.Of != ""
}

// feeds returns those of the running relay's feeds that have an upstream slot.
func (s Subject) feeds() []admin.Feed {
	if s.Status == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.Status.Feeds), func(f admin.Feed) bool {
		return slices.Contains([]string{"retired", "set_aside", "salvaging", "salvaged"}, f.State)
	})
}

// logicalLevel returns the level of a finding that prevents logical replication. That is a failure only if the relay
// has feeds, or takes no WAL.
func (s Subject) logicalLevel() admin.Level {
	return failureIf(!s.Config.Upstream.Physical || len(s.feeds()) > 0)
}

func failureIf(grave bool) admin.Level {
	if grave {
		return admin.Failure
	}
	return admin.Warning
}

func passed(topic admin.Topic, format string, args ...any) admin.Finding {
	return admin.Finding{Level: admin.Passed, Topic: topic, Message: fmt.Sprintf(format, args...)}
}

func found(level admin.Level, topic admin.Topic, message, hint string) admin.Finding {
	return admin.Finding{Level: level, Topic: topic, Message: message, Hint: hint}
}

// foundError turns an error into a finding. It uses hint only if the error has no hint of its own.
func foundError(level admin.Level, topic admin.Topic, err error, hint string) admin.Finding {
	e := protocol.Describe(err)
	return found(level, topic, e.Message, cmp.Or(e.Hint, hint))
}

func megabytes(bytes uint64) string { return fmt.Sprint((bytes+1<<19)>>20, " MB") }
