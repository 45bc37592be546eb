package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/bucket"
	"github.com/walrelay/walrelay/proxy/internal/jobs/ledger"
	"github.com/walrelay/walrelay/proxy/internal/jobs/restore"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/ops/control"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/archive"
)

// RestoreOptions say how to restore a data directory.
type RestoreOptions struct {
	Config *config.Config
	// Force replaces a relay that still streams. Reason goes into the audit log.
	Force  bool
	Reason string
}

// Restore builds the data directory from the archive, and fences the relay that had that before.
func Restore(ctx context.Context, options RestoreOptions) (result admin.Restored, err error) {
	settings := options.Config
	if !settings.Archive.Set() {
		return result, settingsError{errors.New("no archive: give --archive-url, or archive.url in the config file")}
	}
	job := restore.Job{
		Settings: settings, Memory: memory.Budget(settings.MaxMemory), Force: options.Force,
		Actor: audit.Actor{Who: wire.UserName(os.Getuid()), Reason: options.Reason}, Replaced: ledger.Replaced,
	}
	if job.Dialer, err = upstream.NewDialer(settings.Upstream.Conninfo, settings.Name); err != nil {
		return result, settingsError{err}
	}
	if job.Store, err = bucket.Open(settings.Archive); err != nil {
		return result, settingsError{err}
	}
	job.Spool, err = spool.Open(settings.DataDir, spool.Options{
		Log: zap.NewNop(), Stopping: ctx.Done(), DescribeFormat1: protocol.DescribePgoutputItem,
		MaxSize: settings.Spool.MaxSize, Memory: job.Memory,
	})
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, job.Spool.Close()) }()
	return job.Run(ctx)
}

// FetchArchived reads a WAL file from an archive, whether or not its relay is running. It calls use with the content.
// If there is no such file it returns admin.ErrNoWALFile.
func FetchArchived(
	ctx context.Context, settings config.Archive, request admin.WALRequest, use func(io.WriterTo) error,
) error {
	store, err := bucket.Open(settings)
	if err != nil {
		return err
	}
	m, _, err := archive.ReadManifest(ctx, store)
	if err != nil {
		return fmt.Errorf("could not open the archive at %s: %w", settings.URL, err)
	}
	if m == nil {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "there is no archive at %s", settings.URL)
	}
	reader := archive.NewReader(store, feedback.MemoryBudget(feedback.DefaultMemory).ArchiveCache())
	defer reader.Close()
	defer context.AfterFunc(ctx, reader.Close)()
	reader.Follow = true
	reader.Use(m)
	file, err := control.OpenArchived(ctx, store, reader, request)
	if err != nil {
		return err
	}
	return use(file)
}
