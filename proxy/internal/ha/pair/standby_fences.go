package pair

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// A standby's fence is looked at every standbyFenceInterval, since a standby that is rebuilt has lost it.
const standbyFenceInterval = 10 * time.Second

// keepFencesOnStandbys keeps the relay's fence on each standby that it knows of, until ctx ends. PostgreSQL copies no
// physical slot, so after a failover a replaced relay would otherwise find no fence.
func (p *Pair) keepFencesOnStandbys(ctx context.Context) {
	hosts := slices.Clone(p.upstream.Standbys)
	if p.upstream.Dialer.Follows() {
		hosts = append(hosts, p.upstream.Dialer.Hosts()...)
	}
	var keepers sync.WaitGroup
	defer keepers.Wait()
	for i, host := range hosts {
		if slices.ContainsFunc(hosts[:i], func(other *upstream.Dialer) bool { return other.Address() == host.Address() }) {
			continue
		}
		keepers.Go(func() { p.keepFenceOn(ctx, host.Named(p.upstream.Dialer.Name())) })
	}
}

func (p *Pair) keepFenceOn(ctx context.Context, host *upstream.Dialer) {
	for pause := touchInterval; notify.Pause(ctx, pause, nil); {
		if !p.Claimed() {
			continue
		}
		pause = standbyFenceInterval
		if !p.keepsFence() && p.terms.Load().permit.Number == 0 {
			continue
		}
		if err := p.fenceStandby(ctx, host); err != nil {
			pause = fenceRetry
			p.log.Debug("could not leave the fence on a standby", zap.String("address", host.Address()), zap.Error(err))
		}
	}
}

// fenceStandby gives a host the relay's fence in place of older ones, if that host is a standby of the cluster.
// It also drops a permit from the host's time as the primary.
func (p *Pair) fenceStandby(ctx context.Context, host *upstream.Dialer) error {
	conn, err := host.DialArbiter(ctx, upstream.ForPair)
	if err != nil {
		return err
	}
	defer conn.Close()
	identity, err := conn.Identify()
	if err != nil || !conn.Standby() || conn.Relay() || identity.SystemID != p.upstream.Cluster.Identity().SystemID {
		return err
	}
	seen, err := conn.Arbiter()
	role := p.Role()
	if err == nil && p.keepsFence() && !slices.Contains(seen.Fences, role.Generation) {
		err = conn.CreateEmptySlot(host.FenceSlot(role.Generation))
	}
	if err != nil {
		return err
	}
	return dropStale(host, conn, role)
}
