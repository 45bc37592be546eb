package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// result is what a command can print as JSON.
type result interface {
	admin.Status | admin.Slot | []admin.Slot | admin.Feed | []admin.Feed | admin.Outcome | admin.Readiness |
		admin.Mirror | admin.Report | admin.Verification | admin.Salvage | admin.Comparison | admin.Resync |
		admin.Restored | admin.Recovery | versionInfo
}

// show prints a command's result as JSON if --json was given, and otherwise prints text.
func show[T result](a *app, command *cobra.Command, result T, text string) error {
	if !a.json {
		_, err := io.WriteString(command.OutOrStdout(), text)
		return err
	}
	encoder := json.NewEncoder(command.OutOrStdout())
	encoder.SetIndent("", "  ")
	return encoder.Encode(result)
}

func printError(out io.Writer, prefix string, e *protocol.Error) {
	text := ""
	for line := range strings.SplitSeq(e.Message, "\n") {
		text += prefix + harmless(line) + "\n"
	}
	if e.Detail != "" {
		text += "detail: " + harmless(e.Detail) + "\n"
	}
	if e.Hint != "" {
		text += "hint: " + harmless(e.Hint) + "\n"
	}
	_, _ = io.WriteString(out, text)
}

// harmless replaces control characters with spaces, so that text from a server or a user cannot steer the terminal.
func harmless(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

func table(rows [][]string) string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = harmless(row[i])
		}
		_, _ = fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush()
	return text.String()
}

// number is an LSN or a transaction ID. Zero means that there is none.
type number interface {
	protocol.LSN | protocol.XID | uint32
}

// orDash formats a value for a table's cell, with a dash for the zero value.
func orDash[T number | ~string](value T) string {
	if none := *new(T); value == none {
		return "-"
	}
	return fmt.Sprint(value)
}

// size formats a number of bytes as pg_size_pretty does.
func size(n uint64) string {
	units := []string{"bytes", "kB", "MB", "GB", "TB"}
	for n >= 10<<10 && len(units) > 1 {
		n, units = (n>>9+1)>>1, units[1:]
	}
	return fmt.Sprintf("%d %s", n, units[0])
}

func age(since time.Time) string { return time.Since(since).Round(time.Second).String() }
