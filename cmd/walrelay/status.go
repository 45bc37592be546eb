package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// statusTimeout keeps a monitoring script from hanging on a relay that is stuck.
const statusTimeout = 10 * time.Second

func askStatus(ctx context.Context, relay *adminclient.Client) (admin.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return relay.Status(ctx)
}

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use: "status", Args: noArgs,
		Short: "Show the problems, the upstream, the spool, the slots, and who holds back WAL and VACUUM",
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, _ []string) error {
			status, err := askStatus(command.Context(), relay)
			if err != nil {
				return err
			}
			return show(a, command, status, statusText(status))
		}),
	}
}

func statusText(s admin.Status) string {
	upstream := s.Upstream
	rows := [][]string{
		{"relay", fmt.Sprintf("%s, listening on %s", s.Name, s.Listen)},
		{"upstream", fmt.Sprintf("%s, %s for %s, ack = %s",
			upstream.Address, upstream.State, age(upstream.Since), upstream.Ack)},
	}
	rows = append(rows, []string{"spool", spoolText(s)})
	if s.Archive != nil {
		rows = append(rows, []string{"archive", archiveText(*s.Archive)})
	}
	if oldest := recoverableText(s); oldest != "" {
		rows = append(rows, []string{"recoverable from", oldest})
	}
	rows = append(rows,
		[]string{"oldest LSN", claimText(s.Oldest.LSN, s.Oldest.LSNHolder)},
		[]string{"oldest xmin", claimText(s.Oldest.Xmin, s.Oldest.XminHolder)},
		[]string{"oldest catalog_xmin", claimText(s.Oldest.CatalogXmin, s.Oldest.CatalogXminHolder)})
	if s.Oldest.UpstreamLSN != 0 {
		rows = append(rows, []string{"oldest LSN upstream", claimText(s.Oldest.UpstreamLSN, s.Oldest.UpstreamLSNHolder)})
	}
	parts := []string{table(append(rows, failoverRows(s)...)), problemsText(s.Problems)}
	if len(s.Feeds) > 0 {
		parts = append(parts, feedTable(s.Feeds))
	}
	parts = append(parts, slotTable(s.Slots))
	if len(s.DroppedSlots) > 0 {
		parts = append(parts, droppedTable(s.DroppedSlots))
	}
	if len(s.Standbys) > 0 {
		parts = append(parts, standbyTable(s.Standbys))
	}
	return strings.Join(append(parts, consumerTable(s.Consumers)), "\n")
}

func spoolText(s admin.Status) string {
	spool := s.Spool
	text := size(spool.SizeBytes) + " on disk"
	if spool.MaxSizeBytes != 0 {
		text += " of at most " + size(spool.MaxSizeBytes)
	}
	switch {
	case spool.Timeline == 0:
		return "empty"
	case spool.EndLSN == 0:
		return "no WAL, " + text
	}
	text = fmt.Sprintf("%s to %s on timeline %d, %s", spool.StartLSN, spool.EndLSN, spool.Timeline, text)
	if behind := s.Upstream.EndLSN.Since(spool.EndLSN); behind > 0 {
		text += fmt.Sprintf(", %s behind the upstream", size(behind))
	}
	return text
}

func archiveText(a admin.Archive) string {
	text := fmt.Sprintf("%s, %s", a.URL, size(a.SizeBytes))
	switch {
	case a.BehindSince.IsZero():
		return text + ", up to date"
	case a.RestoreTime.IsZero():
		return a.URL + ", no restore point known"
	}
	return text + ", behind for " + age(a.BehindSince)
}

// recoverableText gives the oldest time that the WAL reaches back to, and the one that every feed does.
func recoverableText(s admin.Status) string {
	var parts []string
	add := func(what string, since time.Time) {
		if !since.IsZero() {
			parts = append(parts, fmt.Sprintf("%s (%s ago) for %s", since.Local().Format(time.DateTime), age(since), what))
		}
	}
	var feedsSince time.Time
	for _, feed := range s.Feeds {
		if len(feed.Slots) > 0 && feed.StartTime.After(feedsSince) {
			feedsSince = feed.StartTime
		}
	}
	add("WAL", s.Spool.StartTime)
	add("every feed", feedsSince)
	return strings.Join(parts, ", ")
}

// claimText names the oldest LSN or xmin, and the slot or consumer that needs it.
func claimText[T number](value T, holder string) string {
	if value == 0 {
		return "none"
	}
	return fmt.Sprintf("%v, held by %s", value, holder)
}

var progressHeadings = []string{"FLUSHED", "REPLAYED", "LAG", "XMIN", "CATALOG_XMIN"}

func progressCells(p admin.Progress) []string {
	lag := "-"
	if p.FlushLSN != 0 {
		lag = size(p.LagBytes)
	}
	if late := time.Duration(p.Lag).Truncate(time.Second); late > 0 {
		lag += fmt.Sprint(", ", admin.Duration(late))
	}
	return []string{orDash(p.FlushLSN), orDash(p.ReplayLSN), lag, orDash(p.Xmin), orDash(p.CatalogXmin)}
}

func slotTable(slots []admin.Slot) string {
	if len(slots) == 0 {
		return "no slots\n"
	}
	rows, notes := [][]string{append([]string{"SLOT", "SOURCE", "STATE", "ACTIVE", "GATE"}, progressHeadings...)}, ""
	for _, slot := range slots {
		state, active := string(slot.State), "yes"
		if slot.Temporary {
			state = "temporary"
		}
		if slot.State == admin.Mirrored {
			active = "-"
		} else if !slot.Active {
			active = "not for " + age(slot.InactiveSince)
		}
		cells := []string{string(slot.Name), cmp.Or(string(slot.Feed), slot.Type), state, active, gateCell(slot)}
		rows = append(rows, append(cells, progressCells(slot.Progress)...))
		for _, note := range append(gateNotes(slot), slot.Parallel.String(), slot.Note) {
			if note != "" {
				notes += fmt.Sprintf("%s: %s\n", slot.Name, harmless(note))
			}
		}
	}
	return table(rows) + notes
}

func droppedTable(slots []admin.Slot) string {
	if len(slots) == 0 {
		return "no dropped slots\n"
	}
	rows := [][]string{{"DROPPED SLOT", "SOURCE", "DROPPED", "KEPT UNTIL", "POSITION"}}
	for _, slot := range slots {
		rows = append(rows, []string{
			string(slot.Name), cmp.Or(string(slot.Feed), slot.Type),
			slot.DroppedAt.Local().Format(time.DateTime), slot.KeptUntil.Local().Format(time.DateTime),
			orDash(max(slot.FlushLSN, slot.ReplayLSN)),
		})
	}
	return table(rows)
}

func consumerTable(consumers []admin.Consumer) string {
	if len(consumers) == 0 {
		return "no consumers\n"
	}
	rows, notes := [][]string{append([]string{"CONSUMER", "ADDRESS", "SLOT", "SENT"}, progressHeadings...)}, ""
	for _, c := range consumers {
		cells := []string{orDash(c.ApplicationName), c.Address, orDash(c.Slot), orDash(c.SentLSN)}
		rows = append(rows, append(cells, progressCells(c.Progress)...))
		if c.StandIn != nil {
			notes += harmless(fmt.Sprintf("%s: the upstream waits for it; %s", cells[0], standInText(*c.StandIn))) + "\n"
		}
	}
	return table(rows) + notes
}

func standInText(standIn admin.StandIn) string {
	text := "it has no stand-in there"
	if standIn.PID != 0 {
		text = fmt.Sprint("its stand-in there has PID ", standIn.PID)
	}
	if standIn.CatchingUp {
		text += ", and counts once the consumer has caught up"
	}
	return text
}
