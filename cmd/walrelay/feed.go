package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func (a *app) feedCommand() *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List the feeds with their publications, range and slots", Args: noArgs,
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, _ []string) error {
			status, err := askStatus(command.Context(), relay)
			if err != nil {
				return err
			}
			return show(a, command, status.Feeds, feedTable(status.Feeds)+problemsOf("feed", status.Problems))
		}),
	}
	drop := &cobra.Command{
		Use: "drop NAME", Short: "Drop a feed that no slot needs, and its upstream slot",
		Args: oneName("feed drop", "feed"),
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, args []string) error {
			feed, err := relay.DropFeed(command.Context(), protocol.SlotName(args[0]))
			if err != nil {
				return err
			}
			return show(a, command, feed, fmt.Sprintf("dropped feed %s\n", feed.Name))
		}),
	}
	return group("feed", "List and drop the spooled logical streams", list, drop)
}

func feedTable(feeds []admin.Feed) string {
	if len(feeds) == 0 {
		return "no feeds\n"
	}
	rows, notes := [][]string{{"FEED", "STATE", "DATABASE", "PUBLICATIONS", "START", "END", "SIZE", "SLOTS"}}, ""
	for _, f := range feeds {
		rows = append(rows, []string{
			string(f.Name), f.State, f.Database, f.Content(","),
			orDash(f.StartLSN), orDash(f.EndLSN), size(f.SizeBytes), fmt.Sprint(len(f.Slots)),
		})
		texts := append(sharingNotes(f), f.Note)
		alike := slices.DeleteFunc(slices.Clone(feeds), func(other admin.Feed) bool {
			return other.Name == f.Name || other.Database != f.Database || other.Plugin != f.Plugin ||
				!slices.Equal(other.Publications, f.Publications)
		})
		if len(alike) > 0 || len(f.Options) > 0 {
			texts = append(texts, "its options are "+cmp.Or(feedOptions(f, alike), "the defaults"))
		}
		for _, text := range texts {
			if text != "" {
				notes += fmt.Sprintf("%s: %s\n", f.Name, harmless(text))
			}
		}
	}
	return table(rows) + notes
}

// sharingNotes says which slots a feed serves with which publications, and why it does not share with another.
func sharingNotes(f admin.Feed) (notes []string) {
	for _, share := range f.Shares {
		names := make([]string, len(share.Slots))
		for i, name := range share.Slots {
			names[i] = string(name)
		}
		note := strings.Join(share.Publications, ",") + " for " + cmp.Or(strings.Join(names, ", "), "no slot")
		if share.Ended != nil {
			note += fmt.Sprintf(", until %s: %s", share.EndLSN, share.Ended.Cause)
		}
		notes = append(notes, note)
	}
	if f.Apart != nil {
		notes = append(notes, "it is decoded apart: "+f.Apart.Cause)
	}
	return notes
}

// feedOptions lists the options that tell a feed from alike, the other feeds of the same database and publications. It
// leaves out the settings that they all share.
func feedOptions(f admin.Feed, alike []admin.Feed) string {
	var options []string
	for name, set := range map[string]bool{
		"binary": f.Binary, "messages": f.Messages, "origin=none": f.Origin == "none", "two_phase": f.TwoPhase,
	} {
		if set {
			options = append(options, name)
		}
	}
	for name, value := range f.Options {
		options = append(options, name+"="+value)
	}
	for name, value := range f.Settings {
		if slices.ContainsFunc(alike, func(other admin.Feed) bool { return other.Settings[name] != value }) {
			options = append(options, name+"="+value)
		}
	}
	slices.Sort(options)
	return strings.Join(options, "; ")
}
