// Package control answers the operator's commands on the admin socket, and puts the relay's
// state into the types of package admin. It gathers the facts from which package problems decides what is wrong.
//
// A change to a slot or its gate is durable before it is answered, and the answer says so if the
// mirror does not have it yet. A client that does not read stalls only its own command, and no
// shutdown. Serve returns only when no command is running.
package control

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ha/failover"
	"github.com/walrelay/walrelay/proxy/internal/ha/standin"
	"github.com/walrelay/walrelay/proxy/internal/jobs/archiver"
	"github.com/walrelay/walrelay/proxy/internal/jobs/baseline"
	"github.com/walrelay/walrelay/proxy/internal/jobs/ledger"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/overflow"
	"github.com/walrelay/walrelay/proxy/internal/jobs/place"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/jobs/recovery"
	"github.com/walrelay/walrelay/proxy/internal/jobs/resync"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/jobs/salvage"
	"github.com/walrelay/walrelay/proxy/internal/jobs/share"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	maxHeaderSize = 4 << 10
	socketTimeout = 10 * time.Second
)

// Server has what the commands look at and act on.
type Server struct {
	*Host
	Dialer *upstream.Dialer
	// MirrorStatus describes the relay's part in a pair. It returns nil if the relay is in no pair.
	MirrorStatus func() *admin.Mirror
	// BeforeChange fails while a mirror may have taken over. It is for the commands that begin with a local change.
	BeforeChange func(context.Context) error
	Slots        *slots.Table
	Claims       slots.Claims
	Feeds        *feeds.Set
	Archiver     *archiver.Archiver
	Baselines    *baseline.Taker
	Mover        *move.Mover
	Placer       *place.Placer
	Upkeep       *upkeep.Keeper
	Present      present.Waiter
	Overflow     *overflow.Keeper
	Sharer       *share.Keeper
	Retention    *retention.Keeper
	Failover     *failover.Failover
	Salvager     *salvage.Salvager
	Resyncer     *resync.Runner
	Ledger       *ledger.Keeper
	Recovery     *recovery.Finisher
	Logins       *auth.Authenticator
	StandIns     *standin.Set

	// readers counts the commands that are reading queues.
	readers atomic.Int32
	// skipping lets one skip or unskip of a slot run at a time, since each must see what the other did.
	skipping notify.Locks[protocol.SlotName]
}

// Serve answers commands until ctx ends, and then waits for those that are running.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	defer s.watch(ctx, s)()
	mux := http.NewServeMux()
	handle(mux, adminsock.StatusPath, func(context.Context, command[adminsock.None]) (admin.Status, error) {
		return s.Status()
	})
	handle(mux, adminsock.CreateSlotPath, s.createSlot)
	handle(mux, adminsock.DropSlotPath, s.dropSlot)
	handle(mux, adminsock.RestoreSlotPath, s.restoreSlot)
	handle(mux, adminsock.RewindSlotPath, s.rewindSlot)
	handle(mux, adminsock.AdoptSlotPath, s.adoptSlot)
	handle(mux, adminsock.ReleaseSlotPath, s.releaseSlot)
	handle(mux, adminsock.DropFeedPath, s.dropFeed)
	handle(mux, adminsock.SetDelayPath, s.setDelay)
	handle(mux, adminsock.SetQuotaPath, s.setQuota)
	handle(mux, adminsock.SetParallelPath, s.setParallel)
	handle(mux, adminsock.PausePath, s.pause)
	handle(mux, adminsock.ResumePath, s.resume)
	handle(mux, adminsock.StopBeforePath, s.stopBefore)
	handle(mux, adminsock.StepPath, s.step)
	handle(mux, adminsock.SkipPath, s.skip)
	handle(mux, adminsock.UnskipPath, s.unskip)
	handle(mux, adminsock.FindPath, s.find)
	handle(mux, adminsock.PlanUndoPath, s.planUndo)
	handle(mux, adminsock.ReadyPath, func(ctx context.Context, c command[string]) (admin.Readiness, error) {
		return s.Failover.Ready(ctx, c.args)
	})
	handle(mux, adminsock.CheckPath, s.check)
	handleProgress(mux, adminsock.VerifyPath, s.verify)
	handleProgress(mux, adminsock.SalvagePath, func(
		ctx context.Context, c command[admin.SalvageRequest], progress func(admin.SalvageProgress),
	) (admin.Salvage, error) {
		return s.Salvager.Run(ctx, c.actor, c.name, c.args, progress)
	})
	handleProgress(mux, adminsock.ComparePath, func(
		ctx context.Context, c command[admin.CompareRequest], progress func(admin.CompareProgress),
	) (admin.Comparison, error) {
		return s.Resyncer.Compare(ctx, c.name, c.args, progress)
	})
	handleProgress(mux, adminsock.ResyncPath, func(
		ctx context.Context, c command[admin.ResyncRequest], progress func(admin.CompareProgress),
	) (admin.Resync, error) {
		return s.Resyncer.Resync(ctx, c.actor, c.name, c.args, progress)
	})
	handleFile(mux, adminsock.FetchWALPath, s.fetchWAL)
	handleStream(mux, adminsock.QueuePath, s.listQueue)
	handleStream(mux, adminsock.RowsPath, s.rows)
	handleStream(mux, adminsock.ChangesPath, s.changes)
	handleStream(mux, adminsock.AuditPath, s.audit)
	handle(mux, adminsock.PromotePath, func(context.Context, command[bool]) (admin.Mirror, error) {
		return admin.Mirror{}, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "this relay is not a mirror")
	})
	return serve(ctx, listener, mux, s.Log)
}

// serve runs an HTTP server on the admin socket until ctx ends or the listener fails. In both cases it cancels the
// running commands and waits for them.
func serve(ctx context.Context, listener net.Listener, mux *http.ServeMux, log *zap.Logger) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	server := &http.Server{
		Handler: mux, ReadTimeout: socketTimeout, MaxHeaderBytes: maxHeaderSize, ErrorLog: zap.NewStdLog(log),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
	}
	var serving sync.WaitGroup
	var failure error
	serving.Go(func() {
		defer stop()
		failure = server.Serve(listener)
	})
	<-ctx.Done()
	err := server.Shutdown(context.WithoutCancel(ctx))
	serving.Wait()
	if !errors.Is(failure, http.ErrServerClosed) {
		return failure
	}
	return err
}
