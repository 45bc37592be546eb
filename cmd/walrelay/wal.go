package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
	"github.com/walrelay/walrelay/proxy/config"
)

const (
	walGroup = "wal"
	// standbyTimeout limits a fetch for a standby, so that a relay that hangs cannot block the standby or its promotion
	// for ever.
	standbyTimeout = time.Minute
)

func (a *app) walCommand() *cobra.Command {
	var allowIncomplete bool
	fetch := &cobra.Command{
		Use:   "fetch SEGMENT PATH",
		Short: "Copy a WAL segment or a timeline history file out of the spool, as restore_command",
		Long: "Copy a WAL segment or a timeline history file out of the spool, as restore_command.\n\n" +
			"The last segment is padded with zeros. A PATH of - is standard output.\n" +
			"The exit status is 1, without a word, if there is no such file. For a gap in the WAL, or any\n" +
			"other failure, it is 200, so that PostgreSQL stops and does not take it for the end of the WAL.",
		Example: "  restore_command = 'walrelay wal fetch %f %p --data-dir /var/lib/walrelay'\n" +
			"  restore_command = 'walrelay wal fetch %f %p --archive-url s3://bucket/prefix'",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 || args[1] == "" {
				return errors.New("wal fetch takes the name of a WAL file, and the path to write it to")
			}
			_, err := protocol.ParseWALFile(args[0])
			return err
		},
		RunE: func(command *cobra.Command, args []string) error {
			source, err := a.walSource(command)
			if err != nil {
				return err
			}
			a.understood = true
			request := admin.WALRequest{File: args[0], Whole: a.forStandby, AllowIncomplete: allowIncomplete}
			return a.fetchWAL(command, source, request, args[1])
		},
	}
	fetch.Flags().String("archive-url", "", "read this archive, and not a running relay")
	fetch.Flags().String("archive-endpoint", "", "its S3 server (default: AWS_ENDPOINT_URL, or Amazon's)")
	fetch.Flags().String("archive-region", "", "its bucket's region (default: AWS_REGION, or the store's answer)")
	fetch.Flags().BoolVar(&a.forStandby, "standby", false,
		"for a server in standby mode: only full segments, and exit status 1 if the relay fails")
	fetch.Flags().BoolVar(&allowIncomplete, "allow-incomplete", false,
		"let the recovery end at a gap, or at the end of a spool that lacks WAL")
	return group(walGroup, "Read WAL files from the spool", fetch)
}

// abortsRecovery reports whether a command's failure must abort the recovery of the PostgreSQL server that ran it as
// restore_command.
func (a *app) abortsRecovery(command *cobra.Command) bool {
	ofWAL := command.Name() == walGroup || command.HasParent() && command.Parent().Name() == walGroup
	return ofWAL && (!a.forStandby || !a.understood)
}

// walSource calls use with the content of a WAL file.
type walSource func(ctx context.Context, request admin.WALRequest, use func(io.WriterTo) error) error

// walSource returns the archive if the command line names one, and otherwise the running relay. A setting elsewhere
// does not choose the archive, since that lacks the relay's last moments.
func (a *app) walSource(command *cobra.Command) (walSource, error) {
	if command.Flag("archive-url").Changed {
		settings, err := config.LoadArchive(a.sources(command))
		return func(ctx context.Context, request admin.WALRequest, use func(io.WriterTo) error) error {
			return proxy.FetchArchived(ctx, settings, request, use)
		}, err
	}
	settings, err := a.loadConfig(command)
	return func(ctx context.Context, request admin.WALRequest, use func(io.WriterTo) error) error {
		file, err := adminclient.New(settings.DataDir).FetchWAL(ctx, request)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		return use(bufio.NewReaderSize(file, protocol.MaxWALPayload))
	}, err
}

func (a *app) fetchWAL(command *cobra.Command, source walSource, request admin.WALRequest, path string) error {
	ctx := command.Context()
	if a.forStandby {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, standbyTimeout)
		defer cancel()
	} else {
		debug.SetTraceback("crash") // A panic's exit status, 2, would pass for a missing file.
	}
	err := source(ctx, request.For(path), func(file io.WriterTo) error {
		if path != "-" {
			return replaceFile(path, file)
		}
		_, err := file.WriteTo(command.OutOrStdout())
		return err
	})
	if err != nil {
		return fmt.Errorf("could not fetch %s: %w", request.File, err)
	}
	return nil
}

// replaceFile writes content to path atomically. After a failure, path is as it was.
func replaceFile(path string, content io.WriterTo) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return protocol.Errorf(protocol.InvalidParameterValue, "%q is not a regular file", path).
			WithHint("Name the file to create, or - for standard output.")
	}
	// The umask inherited from PostgreSQL removes the group's read permission, unless the cluster allows group access.
	temp, err := os.OpenFile(path+"."+rand.Text()[:8]+".tmp", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	_, err = content.WriteTo(temp)
	if err == nil {
		err = temp.Sync()
	}
	err = errors.Join(err, temp.Close())
	if err == nil {
		err = os.Rename(temp.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(temp.Name()))
	}
	return nil
}
