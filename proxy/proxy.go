// Package proxy runs a relay, or checks or verifies one. It only wires its sub-packages together.
//
// Settings and the files that they name are read and checked before the data directory is opened, and
// a reload takes effect whole or not at all. The spool is closed only after every goroutine has ended.
package proxy

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/spool"
)

// Options say how to run a relay.
type Options struct {
	Config *config.Config
	// Log is the relay's logger. Its Fatal must end the process; see spool.Options.
	Log *zap.Logger
	// Version is what status reports.
	Version string
	// Reloads delivers a function for each reload. The relay calls it to read the settings, and applies those that need no
	// restart. After an error it keeps its settings, and the log and the status say why.
	Reloads <-chan func() (*config.Config, error)
	// Ready, if set, is called with the settings in force once the relay listens, and after each reload.
	Ready func(*config.Config)
}

// ErrSettings matches, with errors.Is, a refusal to start that only other settings can cure.
var ErrSettings = errors.New("invalid settings")

type settingsError struct{ error }

func (e settingsError) Unwrap() []error { return []error{e.error, ErrSettings} }

// Run runs a relay until ctx ends, or until the relay must not go on. When it returns, all data is durable and every
// goroutine has ended.
func Run(ctx context.Context, options Options) error {
	first, err := checkSettings(options.Config)
	if err != nil {
		return settingsError{err}
	}
	live := &settings{Options: options, memory: memory.Budget(options.Config.MaxMemory)}
	live.Store(first)
	memory.LimitGarbage(ctx, live.memory)
	for {
		again, err := runRoles(ctx, live)
		if !again || err != nil || ctx.Err() != nil {
			return err
		}
	}
}

// runRoles opens the spool, and runs a mirror until it is promoted, and a first relay until it is replaced. It reports
// whether the relay goes on as a mirror. The spool is opened anew for that, so that nothing of a first relay remains.
func runRoles(ctx context.Context, live *settings) (again bool, err error) {
	inForce := live.Load().Config
	store, err := spool.Open(inForce.DataDir, spool.Options{
		Log: live.Log, Stopping: ctx.Done(), DescribeFormat1: protocol.DescribePgoutputItem,
		OpenTables: feedback.Descriptors{Limit: descriptors.Limit()}.OpenTables(), MaxSize: inForce.Spool.MaxSize,
		Memory: live.memory,
	})
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	live.catalog = store.Catalog()
	if err := live.checkCapacity(inForce); err != nil {
		return false, err
	}
	mirroring, err := isMirror(inForce, store.Catalog())
	if err != nil {
		return false, err
	}
	if mirroring {
		outcome, err := runMirror(ctx, live, store)
		if outcome == mirror.Stopped || outcome == mirror.Reopen || err != nil {
			return outcome == mirror.Reopen, err
		}
	}
	err = runFirst(ctx, live, store)
	if errors.Is(err, pair.ErrReplaced) {
		if returns, _ := isMirror(live.Load().Config, store.Catalog()); returns { // Otherwise err says enough.
			return true, nil
		}
	}
	return false, err
}
