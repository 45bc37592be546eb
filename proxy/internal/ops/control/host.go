package control

import (
	"context"
	"net"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
)

// Host has what the admin servers of a first relay and of a mirror have in common.
type Host struct {
	Name    protocol.SlotName
	Version string
	Listen  net.Addr
	// Settings returns the settings in force, and their part of the status.
	Settings func() (*config.Config, admin.Settings)
	Spool    *spool.Spool
	// Cluster is the source of the WAL: the upstream, or for a mirror the first relay.
	Cluster  *cluster.Cluster
	Repairer *repair.Repairer
	// PasswordFiles returns the paths of the files with passwords that the settings in force lead to.
	PasswordFiles func() []string
	Journal       *problems.Journal
	Log           *zap.Logger

	verifying   atomic.Bool
	standstills problems.Standstills
	// inspection is the last inspection of the set-up, or nil before the first.
	inspection atomic.Pointer[problems.Inspection]
}

// status returns the parts of the status that a first relay and a mirror share. size and maxSize are the spool's.
func (h *Host) status(size, maxSize uint64) admin.Status {
	upstream, identity := h.Cluster.Status(), h.Cluster.Identity()
	status := admin.Status{
		Name: string(h.Name), Version: h.Version, Listen: h.Listen.String(),
		Upstream: admin.Upstream{
			State: string(upstream.State), Since: upstream.Since, Address: upstream.Address, Ack: string(upstream.Ack),
			EndLSN: upstream.UpstreamEnd, Problem: upstream.Problem, Warning: upstream.Warning,
		},
		Spool: admin.Spool{
			SystemID: identity.SystemID, Timeline: identity.Timeline, SizeBytes: size, MaxSizeBytes: maxSize,
			Damage: h.Repairer.Damage(),
		},
		Feeds: []admin.Feed{}, Slots: []admin.Slot{}, Consumers: []admin.Consumer{},
		Standbys: []admin.Standby{}, DroppedSlots: []admin.Slot{},
	}
	_, status.Settings = h.Settings()
	status.Spool.FreeBytes, _ = h.Spool.FreeSpace() // After an error, the volume counts as full.
	if view := h.Spool.WAL().View(); view.Started() {
		status.Spool.StartLSN, status.Spool.EndLSN = view.Start(), view.End()
		if view.Start() < view.Cached() {
			status.Spool.CachedLSN = view.Cached()
		}
		if view.Start() < view.End() {
			status.Spool.StartTime, _ = view.ReceivedAt(view.Start()) // Damage is reported by itself.
		}
	}
	return status
}

func (h *Host) verify(
	ctx context.Context, _ command[adminsock.None], progress func(admin.VerifyProgress),
) (admin.Verification, error) {
	alreadyVerifying := h.verifying.Swap(true)
	if alreadyVerifying {
		return admin.Verification{}, protocol.Errorf(protocol.ObjectInUse, "the spool is being verified already")
	}
	defer h.verifying.Store(false)
	return h.Repairer.Verify(ctx, progress)
}
