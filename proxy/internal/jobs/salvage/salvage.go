// Package salvage decodes changes from the past, for which there is no slot.
//
// A scratch standby replays old WAL over a copy of a backup, and so has the catalogs of that time. The
// relay surveys the WAL first, and then hands it over in steps: before each record that cleans up catalog
// rows, all that has committed is decoded into a feed.
//
// That feed is always exact up to its end, except for the transactions that it lists as doubtful.
package salvage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/place"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	defaultScratchDir = "/var/tmp"
	maxDoubtful       = 10_000
	// joinPatience is how long the spool's WAL may take to reach the live feed's start.
	joinPatience = 10 * time.Second
)

// Salvager runs one salvage at a time.
type Salvager struct {
	DataDir  string
	Dialer   *upstream.Dialer
	Cluster  *cluster.Cluster
	Control  *cluster.Control
	WAL      *wal.Log
	Slots    *slots.Table
	Claims   slots.Claims
	Commands slots.Commands
	Feeds    *feeds.Set
	// Room says whether the feeds may grow.
	Room    *ingest.Room
	Creator *upkeep.Creator
	Placer  *place.Placer
	Mover   *move.Mover
	Log     *zap.Logger

	running atomic.Bool
}

// job is one salvage.
type job struct {
	*Salvager
	name     protocol.SlotName
	request  admin.SalvageRequest
	actor    audit.Actor
	progress func(admin.SalvageProgress)

	key     catalog.FeedKey
	role    string
	backup  backup
	wal     walSource
	lease   *slots.Lease
	survey  *survey
	server  *server
	feeder  *feeder
	decoder *decoder
	output  *output

	// created is where the scratch slot is created, reached is how far replay and that slot have come, and until is where
	// the new feed is to end.
	created, reached, until protocol.LSN
	// next is the index of the first of the survey's stops that is still to come.
	next int
}

// Run salvages changes into a new slot. Once that slot exists, a failure to decode is returned as the result's Problem,
// and the slot stays.
func (s *Salvager) Run(
	ctx context.Context, actor audit.Actor, name protocol.SlotName, request admin.SalvageRequest,
	progress func(admin.SalvageProgress),
) (result admin.Salvage, err error) {
	alreadyRunning := s.running.Swap(true)
	if alreadyRunning {
		return result, protocol.Errorf(protocol.ObjectInUse, "another salvage is running")
	}
	defer s.running.Store(false)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	j := &job{
		Salvager: s, name: name, request: request, actor: actor, progress: progress,
		role: cmp.Or(request.Role, s.Dialer.Role()),
	}
	defer func() { err = errors.Join(err, j.cleanUp()) }()
	consistent, err := j.check(ctx, cancel)
	if err == nil {
		err = j.prepare(ctx, consistent)
	}
	if err != nil {
		return result, err
	}
	return j.decodeAll(ctx)
}

func (j *job) report(phase admin.SalvagePhase, done, total uint64) {
	j.progress(admin.SalvageProgress{Phase: phase, DoneBytes: done, TotalBytes: total})
}

func (j *job) cleanUp() (err error) {
	j.hangUp()
	if j.server != nil {
		j.server.stop()
	}
	if j.feeder != nil {
		err = j.feeder.close()
	}
	if j.lease != nil {
		j.lease.Close()
	}
	return errors.Join(err, RemoveScratch(j.DataDir))
}

// prepare copies the backup, starts the scratch server on the copy, and brings a slot there to --from.
func (j *job) prepare(ctx context.Context, consistent protocol.LSN) error {
	parent := cmp.Or(j.request.ScratchDir, defaultScratchDir)
	size, err := j.backup.size(ctx)
	if err != nil {
		return fmt.Errorf("read the backup: %w", err)
	}
	// The server keeps WAL until a checkpoint, and its tables may grow by as much.
	if err := checkSpace(parent, size+min(j.until.Since(j.backup.start), 1<<30)); err != nil {
		return err
	}
	copied, err := newScratch(j.DataDir, parent, j.backup)
	if err == nil {
		err = copied.fill(ctx, j.backup, func(done uint64) { j.report(admin.Copying, done, size) })
	}
	if err != nil {
		return err
	}
	j.feeder, j.key.Settings = newFeeder(copied, j.wal, j.backup.start), j.askTextSettings(ctx)
	if err := j.feeder.feedTo(ctx, j.survey.ready); err != nil {
		return err
	}
	j.report(admin.Replaying, 0, j.created.Since(j.backup.start))
	if j.server, err = copied.start(j.backup, j.survey.limits, j.wal); err != nil {
		return err
	}
	if err := j.recover(ctx); err != nil {
		return err
	}
	if err := j.createSlot(ctx, consistent); err != nil {
		return err
	}
	if err := j.follow(ctx, j.survey.atFirst, j.skipTo); err != nil {
		return err
	}
	if err := j.skipTo(ctx, j.survey.atFirst); err != nil {
		return err
	}
	return j.decoder.checkPublications(ctx, j.key.Publications)
}

// askTextSettings returns the settings that decide how values are written as text. Those that a subscriber sets have a
// subscriber's values. The others have the upstream's values, if it answers.
func (j *job) askTextSettings(ctx context.Context) map[string]string {
	settings := feedback.SubscriberSettings()
	conn, err := cluster.ForKey(j.Dialer, j.key).Dial(ctx, upstream.ForControl)
	if err != nil {
		j.Log.Warn("salvage writes values with default settings, since it cannot ask the upstream", zap.Error(err))
		return settings
	}
	defer conn.Close()
	for _, name := range []string{"timezone", "bytea_output", "lc_monetary"} {
		if rows, _ := conn.Query("SHOW " + name); len(rows) == 1 {
			settings[name] = rows[0][0]
		}
	}
	return settings
}

func refuse(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, args...)
}
