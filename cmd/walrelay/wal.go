package main

import (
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
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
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
		Example: "  restore_command = 'walrelay wal fetch %f %p --data-dir /var/lib/walrelay'",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 || args[1] == "" {
				return errors.New("wal fetch takes the name of a WAL file, and the path to write it to")
			}
			_, err := protocol.ParseWALFile(args[0])
			return err
		},
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, args []string) error {
			request := admin.WALRequest{File: args[0], Whole: a.forStandby, AllowIncomplete: allowIncomplete}
			return a.fetchWAL(command, relay, request, args[1])
		}),
	}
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

func (a *app) fetchWAL(command *cobra.Command, relay *adminclient.Client, request admin.WALRequest, path string) error {
	ctx := command.Context()
	if a.forStandby {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, standbyTimeout)
		defer cancel()
	} else {
		debug.SetTraceback("crash") // A panic's exit status, 2, would pass for a missing file.
	}
	file, err := relay.FetchWAL(ctx, request.For(path))
	if err == nil {
		defer func() { _ = file.Close() }()
		if path == "-" {
			_, err = io.Copy(command.OutOrStdout(), file)
		} else {
			err = replaceFile(path, file)
		}
	}
	if err != nil {
		return fmt.Errorf("could not fetch %s: %w", request.File, err)
	}
	return nil
}

// replaceFile writes content to path atomically. After a failure, path is as it was.
func replaceFile(path string, content io.Reader) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return protocol.Errorf(protocol.InvalidParameterValue, "%q is not a regular file", path).
			WithHint("Name the file to create, or - for standard output.")
	}
	// The umask inherited from PostgreSQL removes the group's read permission, unless the cluster allows group access.
	temp, err := os.OpenFile(path+"."+rand.Text()[:8]+".tmp", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	_, err = io.Copy(temp, content)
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
