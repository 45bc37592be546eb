package queue_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
)

var must, insert = queuetest.Must, queuetest.Insert

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// readerAt returns a reader that has found a source's first item.
func readerAt(t *testing.T, source *queue.Source) (*queue.Reader, queue.Head) {
	t.Helper()
	reader, err := source.Reader(queuetest.Start)
	must(t, err)
	head, found, err := reader.Head()
	if !found {
		t.Fatalf("no item: %v", err)
	}
	return reader, head
}

// scannerAt returns a scanner that stands at a source's first item.
func scannerAt(t *testing.T, source *queue.Source) *queue.Scanner {
	t.Helper()
	scanner := queue.NewScanner(func(protocol.LSN) (*queue.Source, error) { return source, nil }, 0, protocol.MaxLSN)
	if _, found, err := scanner.Next(t.Context()); !found {
		t.Fatalf("no item: %v", err)
	}
	return scanner
}

// sent lists the messages of a source's first item that a consumer gets, by their kinds and tables.
func sent(t *testing.T, source *queue.Source, skip feedback.Skip) string {
	var words []string
	reader, _ := readerAt(t, source)
	reader.Open(skip)
	for reader.InItem() {
		part, err := reader.Next()
		must(t, err)
		switch {
		case part.Omitted, part.Kind == queue.PartContinuation:
		case part.Kind == queue.PartDefinition:
			words = append(words, fmt.Sprint("R", part.Definition.Table))
		case part.ChangesRow():
			words = append(words, fmt.Sprint("I", part.Changes[0].Relation))
		case part.Data[0] == 'T':
			equal(t, "size of a TRUNCATE", part.Size, len(part.Data))
			words = append(words, fmt.Sprint("T", protocol.TruncatedRelations(part.Data), "cascade=", part.Data[5]))
		default:
			words = append(words, string(part.Data[:1]))
		}
	}
	return strings.Join(words, " ")
}

// narrowed returns a feed for a consumer that wants no logical messages, and whose fit gives table 2 that fate.
func narrowed(feed *queuetest.Feed, fate feedback.Fate) *queue.Source {
	wants := feed.Record.Key
	wants.Messages = false
	fit := &feedback.Fit{Tables: map[protocol.RelationID]feedback.Fate{2: fate}, Rest: feedback.TableWanted}
	return queue.NewSource(feed.Current, feed.Log, feedback.Leg{Until: protocol.MaxLSN, Fit: fit}, wants, nil)
}

func TestTheStreamTheTallyAndTheRowsAgree(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, "a"), insert(2, "b"), queuetest.Message("c"), queuetest.Truncate(1, 2, 3), insert(3, "d"))
	whole, narrow := feed.Source(), narrowed(feed, feedback.TableUnwanted)
	table1 := map[protocol.RelationID]protocol.QualifiedName{1: {}}
	for name, c := range map[string]struct {
		source *queue.Source
		skip   feedback.Skip
		// rows has the listed rows' numbers. A skipped row's is negative.
		sent, rows string
	}{
		"all": {whole, feedback.Skip{}, "B R1 I1 R2 I2 M R3 T[1 2 3]cascade=1 I3 C", "[1 2 3 4 5 6 7]"},
		"skipped rows": {
			whole, feedback.Skip{Rows: []uint64{3, 5, 7}},
			"B R1 I1 R2 I2 R3 T[1 3]cascade=0 C", "[1 2 -3 4 -5 6 -7]",
		},
		"a skipped table": {
			whole, feedback.Skip{Tables: table1},
			"B R1 R2 I2 M R3 T[2 3]cascade=0 I3 C", "[-1 2 3 -4 5 6 7]",
		},
		"a fit keeps the numbers": {narrow, feedback.Skip{}, "B R1 I1 R3 T[1 3]cascade=1 I3 C", "[1 4 6 7]"},
		"a fit and a skip":        {narrow, feedback.Skip{Rows: []uint64{4, 6}}, "B R1 I1 R3 I3 C", "[1 -4 -6 7]"},
	} {
		t.Run(name, func(t *testing.T) {
			equal(t, "sent", sent(t, c.source, c.skip), c.sent)
			var rows []int
			var left uint64
			err := scannerAt(t, c.source).Rows(t.Context(), c.skip, anyChange, func(row admin.Row) error {
				if row.Skipped {
					rows = append(rows, -int(row.Row))
				} else {
					rows, left = append(rows, int(row.Row)), left+1
				}
				return nil
			})
			must(t, err)
			equal(t, "rows", fmt.Sprint(rows), c.rows)
			summary, err := scannerAt(t, c.source).Summarize(t.Context(), c.skip)
			must(t, err)
			equal(t, "all changes", total(summary.All), uint64(len(rows)))
			equal(t, "changes left", total(summary.Left), left)
		})
	}
}

func anyChange(queue.TableChange) bool { return true }

func total(tally feedback.Tally) (rows uint64) {
	for _, count := range tally {
		rows += count.Rows
	}
	return rows
}

func TestATallyCountsByTableInOrderOfAppearance(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(2, "a"), insert(2, "b"), insert(1, "c"), insert(2, "d"), queuetest.Truncate(2))
	summary, err := scannerAt(t, feed.Source()).Summarize(t.Context(), feedback.Skip{Whole: true})
	must(t, err)
	equal(t, "tally", fmt.Sprint(summary.All),
		"[{2 public.t2 insert 3} {1 public.t1 insert 1} {2 public.t2 truncate 1}]")
	equal(t, "counts left", len(summary.Left), 0)
}

func TestInlineDefinitionsAreResolvedLikeReferences(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, queuetest.Type(), queuetest.Relation(2), insert(2, "a"), queuetest.Relation(1), insert(1, "b"))
	equal(t, "sent", sent(t, feed.Source(), feedback.Skip{}), "B R2 I2 R1 I1 C")
	equal(t, "sent under a fit", sent(t, narrowed(feed, feedback.TableUnwanted), feedback.Skip{}), "B R1 I1 C")
	summary, err := scannerAt(t, feed.Source()).Summarize(t.Context(), feedback.Skip{})
	must(t, err)
	equal(t, "tally", fmt.Sprint(summary.All), "[{2 public.t2 insert 1} {1 public.t1 insert 1}]")
}

func TestRowsJoinTheLongMessagesThatFit(t *testing.T) {
	feed, long := queuetest.NewFeed(t), strings.Repeat("x", 2<<20)
	feed.Commit(1, insert(1, long+"1"), insert(1, long+"2"), insert(1, "3"))
	var values []string
	fits := func(c queue.TableChange) bool { return c.Row > 1 }
	must(t, scannerAt(t, feed.Source()).Rows(t.Context(), feedback.Skip{}, fits, func(row admin.Row) error {
		values = append(values, *row.New[0].Value)
		return nil
	}))
	equal(t, "the values are right", slices.Equal(values, []string{long + "2", "3"}), true)
}

func TestReadingALargeItemKeepsAliveAndCanBeCancelled(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, strings.Repeat("x", 4<<20)))
	reader, _ := readerAt(t, feed.Source())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	calls := 0
	_, err := reader.Fork().Summarize(ctx, feedback.Skip{}, func() error {
		calls++
		if calls == 2 {
			cancel()
		}
		return nil
	})
	equal(t, "cancelled", errors.Is(err, context.Canceled), true)
	equal(t, "calls", calls, 2)

	summary, err := reader.Summarize(t.Context(), feedback.Skip{}, nil)
	must(t, err)
	equal(t, "changes that the original reader finds", total(summary.All), 1)
}

func TestAGapNamesTheDoubtedTablesAndLeavesTheItemUnread(t *testing.T) {
	feed := queuetest.NewFeed(t)
	feed.Commit(1, insert(1, "a"), insert(2, "b"))
	for fate, doubted := range map[feedback.Fate]bool{feedback.TableDoubted: true, feedback.TableUnwanted: false} {
		reader, head := readerAt(t, narrowed(feed, fate))
		gap, err := reader.Gap(t.Context(), head, nil)
		must(t, err)
		equal(t, "there is a gap", gap.Set(), doubted)
		equal(t, "it names the table", strings.Contains(gap.Cause, "the changes to public.t2 were"), doubted)
		reader.Open(feedback.Skip{})
		first, err := reader.Next()
		must(t, err)
		equal(t, "first message", first.Data[0], 'B')
	}
}
