package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
)

// parsedFlag is a flag whose value is parsed with the command line, so that a bad value is a usage error.
type parsedFlag struct {
	kind string
	set  func(text string) error
}

func (f parsedFlag) Set(text string) error { return f.set(text) }
func (f parsedFlag) String() string        { return "" }
func (f parsedFlag) Type() string          { return f.kind }

// one returns a flag that may be given once.
func one[T any](kind string, value *T, parse func(string) (T, error)) parsedFlag {
	given := false
	return parsedFlag{kind: kind, set: func(text string) (err error) {
		if given {
			return errors.New("give it once")
		}
		*value, err = parse(text)
		given = true
		return err
	}}
}

// maxList is the most bytes that a list on standard input may have.
const maxList = 4 << 20

// many returns a flag that may be repeated. Each value is a list, separated by commas or spaces, or - to read the list
// from standard input.
func many[T any](kind string, values *[]T, parse func(string) (T, error)) parsedFlag {
	return parsedFlag{kind: kind, set: func(text string) error {
		if text == "-" {
			input, err := io.ReadAll(io.LimitReader(os.Stdin, maxList+1))
			if err != nil || len(input) > maxList {
				return cmp.Or(err, fmt.Errorf("the list is longer than %d MB", maxList>>20))
			}
			text = string(input)
		}
		items := strings.Fields(strings.ReplaceAll(text, ",", " "))
		if len(items) == 0 {
			return errors.New("it is empty")
		}
		for _, item := range items {
			value, err := parse(item)
			if err != nil {
				return err
			}
			*values = append(*values, value)
		}
		return nil
	}}
}

func parseTime(text string) (time.Time, error)    { return admin.ParseTime(text, time.Now()) }
func parsePoint(text string) (admin.Point, error) { return admin.ParsePoint(text, time.Now()) }

// parseSince parses the start of a period. It refuses a time in the future, which is usually a time of day that was
// meant as yesterday's.
func parseSince(text string) (time.Time, error) {
	t, err := parseTime(text)
	if err == nil && t.After(time.Now()) {
		return t, fmt.Errorf("%s is in the future; add the date", admin.Point{Time: t})
	}
	return t, err
}

func parseLSN(text string) (protocol.LSN, error) {
	lsn, err := protocol.ParseLSN(text)
	if err != nil || lsn == 0 {
		return 0, errors.New("write an LSN as in 16/B374D848")
	}
	return lsn, nil
}

// parseXID parses a transaction ID. It drops the epoch, if the ID has one as from pg_current_xact_id.
func parseXID(text string) (protocol.XID, error) {
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil || protocol.XID(n) == 0 {
		return 0, errors.New("a transaction ID is a whole number from 1 up")
	}
	return protocol.XID(n), nil
}

func parseCount(text string) (uint64, error) {
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil || n == 0 {
		return 0, errors.New("use a whole number from 1 up")
	}
	return n, nil
}

func parseOp(text string) (protocol.Op, error)      { return parseOneOf(protocol.Ops(), text) }
func parseMatchOp(text string) (protocol.Op, error) { return parseOneOf(protocol.MatchOps(), text) }

func parseOneOf(ops []protocol.Op, text string) (protocol.Op, error) {
	if op := protocol.Op(strings.ToLower(text)); slices.Contains(ops, op) {
		return op, nil
	}
	return "", fmt.Errorf("use one of %v", ops)
}

// selectorFlags adds the flags that select one transaction, or any number of transactions if several is set.
func selectorFlags(command *cobra.Command, s *admin.Selector, several bool) {
	flags := command.Flags()
	flags.Var(one("TIME", &s.Time, parseTime), "time", "the first transaction that committed then or later")
	if several {
		flags.Var(many("ID", &s.XIDs, parseXID), "xid",
			"the transactions with these IDs; may be repeated, a list, or - for standard input")
		flags.Var(many("LSN", &s.LSNs, parseLSN), "lsn",
			"the transactions with these commit LSNs; may be repeated, a list, or - for standard input")
		flags.Var(one("LSN", &s.Through, parseLSN), "through",
			"after one transaction, all that follow it up to this commit LSN")
		return
	}
	flags.Var(one("ID", &s.XIDs, listOfOne(parseXID)), "xid", "the transaction with this ID")
	flags.Var(one("LSN", &s.LSNs, listOfOne(parseLSN)), "lsn", "the transaction with this commit LSN")
	command.MarkFlagsMutuallyExclusive("xid", "lsn", "time")
}

func listOfOne[T any](parse func(string) (T, error)) func(string) ([]T, error) {
	return func(text string) ([]T, error) {
		value, err := parse(text)
		return []T{value}, err
	}
}

// settingFlags adds a flag for each setting and returns those settings. It leaves out data_dir, whose flag every
// command inherits.
func settingFlags(command *cobra.Command) []config.Setting {
	settings := slices.DeleteFunc(config.Settings(), func(s config.Setting) bool { return s.Key == "data_dir" })
	for _, s := range settings {
		command.Flags().String(s.Flag, s.Default, s.Help)
	}
	return settings
}
