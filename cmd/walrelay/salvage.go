package main

import (
	"fmt"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func (a *app) salvageCommand() *cobra.Command {
	var (
		request admin.SalvageRequest
		slot    protocol.SlotName
	)
	command := a.audited(&cobra.Command{
		Use: "salvage", Short: "Decode changes from the past into a new slot, from a base backup and WAL", Args: noArgs,
		Long: "Decode changes from the past into a new slot, from a base backup and WAL. " +
			"It needs PostgreSQL 16 or later.\n\n" +
			"The relay runs a scratch server on a copy of the backup. If it has to stop short, the exit status\n" +
			"is 1, and the slot has exactly the changes up to there. Progress goes to standard error.",
		Example: "  walrelay salvage --backup /backups/sunday --database shop --publication p " +
			"--from '2026-03-02 09:00' --slot rescued",
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, _ []string) error {
			meter := progressMeter{out: command.ErrOrStderr()}
			progress := func(p admin.SalvageProgress) { meter.show(string(p.Phase), p.DoneBytes, p.TotalBytes) }
			result, err := relay.Salvage(command.Context(), slot, request, progress)
			if err != nil {
				return err
			}
			if err := show(a, command, result, salvageText(result)); err != nil || result.Problem == nil {
				return err
			}
			return result.Problem
		}),
	})
	flags := command.Flags()
	flags.Var(one("DIR", &request.Backup, filepath.Abs), "backup",
		"a plain base backup that had ended by --from; it is only read")
	flags.StringVar(&request.Database, "database", "", "the database's `name`")
	flags.StringSliceVar(&request.Publications, "publication", nil, "the `names` of publications that existed at --from")
	flags.Var(one("LSN|TIME", &request.From, parsePoint), "from",
		"begin with the first transaction that committed then or later")
	flags.Var(one("LSN|TIME", &request.To, parsePoint), "to", "end there (default: go on into the live feed)")
	flags.Var(one("NAME", &slot, func(text string) (protocol.SlotName, error) {
		return protocol.SlotName(text), protocol.SlotName(text).Validate()
	}),
		"slot", "the slot to create")
	flags.BoolVar(&request.PastCleanup, "past-cleanup", false,
		"go on past the cleanup of catalog rows, and hold the slot before each transaction that it may affect")
	flags.Var(one("DIR", &request.WALDir, filepath.Abs), "wal-dir", "uncompressed segments from before the spool's start")
	flags.Var(one("DIR", &request.BinDir, filepath.Abs), "bin-dir",
		"PostgreSQL's programs, of the backup's version (default: the usual places)")
	flags.Var(one("DIR", &request.ScratchDir, filepath.Abs), "scratch-dir", "where the copy goes (default /var/tmp)")
	flags.StringVar(&request.Role, "role", "",
		"a `role` that could replicate when the backup was taken (default: the relay's)")
	for _, name := range []string{"backup", "database", "publication", "from", "slot"} {
		_ = command.MarkFlagRequired(name) // It fails only for an unknown flag.
	}
	return command
}

func salvageText(s admin.Salvage) string {
	text := fmt.Sprintf("slot %s has the transactions from %s to %s, %d in all",
		s.Slot, s.StartLSN, s.EndLSN, s.Transactions)
	if s.Joins != "" {
		text += fmt.Sprintf(", and goes on with the feed %s", s.Joins)
	}
	text += "\n"
	if len(s.Doubtful) == 0 {
		return text
	}
	rows := [][]string{{"XID", "COMMIT LSN", "COMMITTED"}}
	for _, d := range s.Doubtful {
		rows = append(rows, []string{fmt.Sprint(d.XID), d.CommitLSN.String(), d.CommitTime.Local().Format(time.DateTime)})
	}
	return text + "\nThese may have been decoded wrongly, or not at all. The slot is held before each:\n" + table(rows) +
		fmt.Sprintf("Read one with walrelay queue show %[1]s --xid XID. "+
			"Skip it if need be, and then run walrelay slot resume %[1]s.\n", s.Slot)
}
