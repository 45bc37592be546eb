// Package slotstest opens a slot table and its feeds on a real spool, for the tests of the packages that use them.
package slotstest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
)

// Relay is the part of a relay that needs no network. A restart replaces the spool and all that rests on it.
type Relay struct {
	// Config has the default settings. A change applies from the next restart.
	Config config.Config
	Mirror *Mirror
	Log    *zap.Logger
	Logs   *observer.ObservedLogs

	Spool    *spool.Spool
	Feeds    *feeds.Set
	Slots    *slots.Table
	Claims   slots.Claims
	Commands slots.Commands

	t testing.TB
	// ahead is how far the table's clock is ahead of the real one.
	ahead atomic.Int64
}

// Open opens an empty relay in a temporary directory, until the test ends.
func Open(t testing.TB) *Relay {
	t.Helper()
	settings, err := config.Load(config.Sources{
		Getenv: func(string) string { return "" }, Flags: map[string]string{"data-dir": t.TempDir()},
	})
	Must(t, err)
	core, logs := observer.New(zap.InfoLevel)
	r := &Relay{Config: *settings, Mirror: new(Mirror), Log: zap.New(core), Logs: logs, t: t}
	r.open(false)
	t.Cleanup(r.Close)
	return r
}

func (r *Relay) open(readOnly bool) {
	r.t.Helper()
	var err error
	r.Spool, err = spool.Open(r.Config.DataDir, spool.Options{Log: zap.NewNop(), ReadOnly: readOnly})
	Must(r.t, err)
	commits := commit.Path{Mirror: r.Mirror, Log: r.Log}
	r.Feeds, err = feeds.Open(feeds.Options{Spool: r.Spool, Commits: commits, SlotName: Names{}.FeedSlot})
	Must(r.t, err)
	r.Slots, err = slots.Open(slots.Options{
		Config: new(r.Config), Catalog: r.Spool.Catalog(), WAL: r.Spool.WAL(), Feeds: r.Feeds, Commits: commits,
		Names: Names{}, Follower: noFollower{}, DeadEnd: func() *protocol.Error { return nil }, Log: r.Log,
		Now: func() time.Time { return time.Now().Add(time.Duration(r.ahead.Load())) },
	})
	Must(r.t, err)
	r.Claims, r.Commands = slots.NewClaims(r.Slots), slots.NewCommands(r.Slots)
}

// Close releases the data directory, if it is open. It stores nothing, so to the slot table it is a crash.
func (r *Relay) Close() {
	r.t.Helper()
	if r.Spool != nil {
		Must(r.t, errors.Join(r.Feeds.Close(), r.Spool.Close()))
	}
	r.Spool = nil
}

// Restart opens the relay again after a crash.
func (r *Relay) Restart() {
	r.t.Helper()
	r.Close()
	r.open(false)
}

// RestartReadOnly is Restart with a catalog that fails every write.
func (r *Relay) RestartReadOnly() {
	r.t.Helper()
	r.Close()
	r.open(true)
}

// Pass moves the slot table's clock forward.
func (r *Relay) Pass(d time.Duration) { r.ahead.Add(int64(d)) }

// Logged counts the lines of the log whose message has a text.
func (r *Relay) Logged(text string) int { return r.Logs.FilterMessageSnippet(text).Len() }

// ErrNoMirror is the error of a mirror that is absent.
var ErrNoMirror = errors.New("the mirror is absent")

// Mirror stands in for the mirror that changes wait for. The zero one confirms everything at once.
type Mirror struct {
	// Answer, if set, is called in place of each wait.
	Answer func() error
}

// Await is the wait of commit.Copy.
func (m *Mirror) Await(context.Context) error {
	if m.Answer == nil {
		return nil
	}
	return m.Answer()
}

// Leave has every wait fail from now on.
func (m *Mirror) Leave() { m.Answer = func() error { return ErrNoMirror } }

// Names are those of a relay named walrelay.
type Names struct{}

// Owns reports whether a name is that of one of the relay's upstream slots.
func (Names) Owns(name protocol.SlotName) bool { return strings.HasPrefix(string(name), "walrelay") }

// FeedSlot returns the name of a feed's upstream slot.
func (Names) FeedSlot(id feedback.FeedID) protocol.SlotName {
	return protocol.SlotName(fmt.Sprint("walrelay_f", id))
}

type noFollower struct{}

func (noFollower) Flushed(protocol.SlotName, bool, protocol.TimelineID, protocol.LSN) {}
func (noFollower) CutBack(protocol.LSN)                                               {}
