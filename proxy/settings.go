package proxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/ha/failover"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
	"github.com/walrelay/walrelay/proxy/internal/ops/control"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// loaded is a Config together with what was read from the files that it names. It is immutable.
type loaded struct {
	*config.Config
	upstream *upstream.Dialer
	// first is the dialer for mirror.of, or nil if that is not set.
	first    *upstream.Dialer
	standbys []*upstream.Dialer
	policy   *auth.Policy
	status   admin.Settings
	// passwordFiles are the paths of the files with passwords.
	passwordFiles []string
}

// checkSettings parses the connection strings and reads the files that the settings name. It makes no connection.
func checkSettings(settings *config.Config) (l *loaded, err error) {
	l = &loaded{Config: settings, status: admin.Settings{LoadedAt: time.Now()}}
	if l.upstream, err = upstream.NewDialer(settings.Upstream.Conninfo, settings.Name); err != nil {
		return nil, err
	}
	l.upstream = l.upstream.Compressing(settings.Upstream.Compress)
	if l.policy, err = auth.LoadPolicy(settings, l.upstream); err != nil {
		return nil, err
	}
	if l.policy.TLS != nil {
		l.status.CertificateExpires = certs.Expiry(l.policy.TLS.Chain)
	}
	if l.standbys, err = failover.Dialers(settings); err != nil {
		return nil, err
	}
	for _, rule := range settings.Slots {
		if rule.Subscriber == "" {
			continue
		}
		if err := upstream.CheckConninfo(rule.Subscriber); err != nil {
			return nil, fmt.Errorf("the rule for %q: %w", rule.Name, err)
		}
	}
	if settings.Mirror.Of != "" {
		l.first, err = mirror.NewDialer(settings)
	}
	l.passwordFiles = l.findPasswordFiles()
	return l, err
}

// reloaded returns the settings that are in force after a reload has read file. It does not touch the running dialers;
// renew does that.
func (l *loaded) reloaded(file *config.Config) (*loaded, error) {
	merged, pending, err := l.Reloaded(file)
	if err != nil {
		return nil, err
	}
	// keep puts the running connection string back if the new one leads to other servers, which takes a restart.
	keep := func(key string, conninfo *string, running string, dialer *upstream.Dialer) {
		next, err := upstream.NewDialer(*conninfo, l.Name)
		if dialer == nil || *conninfo == "" || err == nil && !dialer.SameWay(next) {
			if *conninfo != running && !slices.Contains(pending, key) {
				pending = append(pending, key)
			}
			*conninfo = running
		}
	}
	keep("upstream.conninfo", &merged.Upstream.Conninfo, l.Upstream.Conninfo, l.upstream)
	keep("mirror.of", &merged.Mirror.Of, l.Mirror.Of, l.first)
	merged.Standbys = slices.Clone(merged.Standbys)
	for i, standby := range l.Standbys {
		keep("standby", &merged.Standbys[i].Conninfo, standby.Conninfo, l.standbys[i])
	}
	next, err := checkSettings(merged)
	if err != nil {
		return nil, err
	}
	if !slices.EqualFunc(l.dialers(), next.dialers(), (*upstream.Dialer).SameWay) {
		return nil, errors.New("a service file now names other hosts, another role or another database, " +
			"which takes a restart")
	}
	ends := next.status.CertificateExpires
	if next.policy.TLS != nil && ends.Before(time.Now()) && !ends.Equal(l.status.CertificateExpires) {
		return nil, fmt.Errorf("tls.cert_file: the new certificate expired on %s", ends.Format(time.DateOnly))
	}
	// A password file that cannot be read counts as an empty one.
	if l.Upstream.Conninfo == merged.Upstream.Conninfo && l.upstream.Password() != "" && next.upstream.Password() == "" {
		return nil, errors.New("the upstream role's password is no longer known; " +
			"is the password file missing, or without its line?")
	}
	next.status.PendingRestart = pending
	return next, nil
}

func (l *loaded) dialers() []*upstream.Dialer {
	all := append([]*upstream.Dialer{l.upstream}, l.standbys...)
	if l.first != nil {
		all = append(all, l.first)
	}
	return all
}

// renew gives the running dialers the passwords and certificates of next's dialers, and then puts the running dialers
// into next.
func (l *loaded) renew(next *loaded) {
	for i, dialer := range l.dialers() {
		dialer.Renew(next.dialers()[i])
	}
	next.upstream, next.first, next.standbys = l.upstream, l.first, l.standbys
}

// settings has the settings that are in force. It outlives a mirror's promotion.
type settings struct {
	Options
	atomic.Pointer[loaded]
	// catalog has the feeds that reloaded settings must leave room for.
	catalog *catalog.Catalog
	// memory is max_memory, or its default.
	memory feedback.MemoryBudget
}

// host returns the part of the admin server that a first relay and a mirror have in common.
func (s *settings) host(name protocol.SlotName, source *cluster.Cluster, repairer *repair.Repairer) *control.Host {
	return &control.Host{
		Name: name, Version: s.Version, Spool: repairer.Spool, Cluster: source, Repairer: repairer, Log: s.Log,
		Journal: problems.NewJournal(s.Log), PasswordFiles: func() []string { return s.Load().passwordFiles },
		Settings: func() (*config.Config, admin.Settings) {
			inForce := s.Load()
			return inForce.Config, inForce.status
		},
	}
}

// serveReloads handles reloads until ctx ends. It calls apply to hand the accepted settings to the relay's parts.
func (s *settings) serveReloads(ctx context.Context, apply func(context.Context, *loaded) error) error {
	for {
		if s.Ready != nil {
			s.Ready(s.Load().Config)
		}
		select {
		case read := <-s.Reloads:
			if next := s.reload(read); next != nil {
				if err := apply(ctx, next); err != nil {
					return fmt.Errorf("apply the reloaded settings: %w", err)
				}
				s.Store(next)
				s.Log.Info("reloaded the settings")
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// reload reads and checks new settings. If they are refused, it records why in the status and returns nil.
func (s *settings) reload(read func() (*config.Config, error)) (next *loaded) {
	running := s.Load()
	file, err := read()
	if err == nil {
		next, err = running.reloaded(file)
	}
	if err == nil {
		err = s.checkCapacity(next.Config)
	}
	if err != nil {
		refused := *running
		refused.status.Problem = protocol.Describe(err)
		s.Store(&refused)
		s.Log.Error("the settings were not reloaded, and those from before stay in force", zap.Error(err))
		return nil
	}
	running.renew(next)
	if pending := next.status.PendingRestart; len(pending) > 0 {
		s.Log.Warn("some changed settings take a restart", zap.Strings("keys", pending))
	}
	return next
}
