package slots_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

func TestCommandsWaitForTheMirrorOnceTheyAreStored(t *testing.T) {
	client := st.NewConsumer().Client
	for name, c := range map[string]struct {
		run    func(context.Context, slots.Commands) error
		stored func(*st.Relay) bool
	}{
		"create": {
			run: func(ctx context.Context, c slots.Commands) error {
				return c.Create(ctx, client, protocol.CreateSlot{Name: "new"})
			},
			stored: func(r *st.Relay) bool { return r.Stored("new").Phase == feedback.SlotOwned },
		},
		"copy": {
			run: func(ctx context.Context, c slots.Commands) error {
				return c.Copy(ctx, client, slots.Copy{From: "s", To: "new", Logical: true})
			},
			stored: func(r *st.Relay) bool { return r.Stored("new").Flushed == 100 },
		},
		"alter": {
			run: func(ctx context.Context, c slots.Commands) error {
				return c.Alter(ctx, client, protocol.AlterSlot{Name: "s", Options: []protocol.Option{{Name: "failover"}}})
			},
			stored: func(r *st.Relay) bool { return r.Stored("s").Logical.Failover },
		},
		"advance": {
			run:    func(ctx context.Context, c slots.Commands) error { return c.Advance(ctx, client, "s", 300) },
			stored: func(r *st.Relay) bool { return r.Stored("s").Flushed == 300 },
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := st.Open(t)
			r.Add(st.Logical("s", 100, r.AddFeed("p", 100).ID))
			var storedAtWait []bool
			r.Mirror.Answer = func() error {
				storedAtWait = append(storedAtWait, c.stored(r))
				return st.ErrNoMirror
			}
			ctx, receipt := commit.WithReceipt(t.Context())

			st.Must(t, c.run(ctx, r.Commands))

			st.Equal(t, "whether the change was stored, at each wait", storedAtWait, []bool{true})
			st.Equal(t, "the client is warned", receipt.Warning() != "", true)
		})
	}
}

func TestATemporarySlotIsItsOwnersAloneAndIsNeverStored(t *testing.T) {
	r, owner, other := withWAL(t), st.NewConsumer().Client, st.NewConsumer().Client
	r.Mirror.Leave()

	st.Must(t, r.Commands.Create(t.Context(), owner, protocol.CreateSlot{Name: "s", Temporary: true, ReserveWAL: true}))

	st.Equal(t, "waits for the mirror", r.Logged("not on the mirror"), 0)
	st.Refused(t, "another client's advance", r.Commands.Advance(t.Context(), other, "s", 6*segment), protocol.ObjectInUse)
	st.Must(t, r.Commands.Copy(t.Context(), owner, slots.Copy{From: "s", To: "alike"}))
	st.Must(t, r.Commands.Copy(t.Context(), owner, slots.Copy{From: "s", To: "permanent", Temporary: new(false)}))
	st.Equal(t, "stored positions", []protocol.LSN{
		r.Stored("s").Flushed, r.Stored("alike").Flushed, r.Stored("permanent").Flushed,
	}, []protocol.LSN{0, 0, 5 * segment})
	r.Commands.DropTemporary(other)
	st.Equal(t, "slots after another client has left", len(r.Slots.List()), 3)
	r.Commands.DropTemporary(owner)
	st.Equal(t, "slots after the owner has left", len(r.Slots.List()), 1)
}

func TestACopyHasAGateOfItsOwnAndIsNotForFailover(t *testing.T) {
	r := st.Open(t)
	source := st.Logical("s", 100, r.AddFeed("p", 100).ID)
	source.Logical.Failover = true
	r.Add(source)
	st.Must(t, pause(t, r, "s"))

	st.Must(t, r.Commands.Copy(t.Context(), nil, slots.Copy{From: "s", To: "copy", Logical: true}))

	for name, want := range map[protocol.SlotName]bool{"s": true, "copy": false} {
		info := r.Slots.Describe(name)
		st.Equal(t, string(name)+" is paused, and is for failover",
			[]bool{info.Queue.State().Paused, info.Logical.Failover}, []bool{want, want})
	}
}

func TestCopyRefuses(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", segment))
	r.Add(st.Physical("unreserved", 0))
	r.Add(st.Physical("before_the_spool", segment-1))
	r.Add(st.Physical("moving", segment), feedback.SlotTakeOver)
	for asked, want := range map[slots.Copy]protocol.SQLState{
		{From: "s", To: "moving"}:             protocol.DuplicateObject,
		{From: "s", To: "walrelay_f1"}:        protocol.DuplicateObject,
		{From: "s", To: "new", Logical: true}: protocol.FeatureNotSupported,
		{From: "unreserved", To: "new"}:       protocol.ObjectNotInPrerequisiteState,
		{From: "before_the_spool", To: "new"}: protocol.ObjectNotInPrerequisiteState,
		{From: "moving", To: "new"}:           protocol.ObjectNotInPrerequisiteState,
	} {
		st.Refused(t, fmt.Sprintf("%+v", asked), r.Commands.Copy(t.Context(), nil, asked), want)
	}
	st.Is(t, "no source", r.Commands.Copy(t.Context(), nil, slots.Copy{From: "missing", To: "new"}), slots.ErrNotHere)
}

func TestAdvanceGoesNeitherBackNorPastAPause(t *testing.T) {
	r, client := st.Open(t), st.NewConsumer().Client
	r.Add(st.Logical("s", 200, r.AddFeed("p", 100).ID))
	advance := func(to protocol.LSN) error { return r.Commands.Advance(t.Context(), client, "s", to) }

	st.Refused(t, "back", advance(100), protocol.ObjectNotInPrerequisiteState)
	st.Must(t, pause(t, r, "s"))
	st.Refused(t, "past a pause", advance(300), protocol.ObjectNotInPrerequisiteState)
	st.Must(t, r.Slots.Describe("s").Queue.Edit(t.Context(), audit.Relay, func(d *gates.Draft) error {
		d.Gate = feedback.Gate{OwnDelay: true, Delay: time.Hour}
		return nil
	}))
	st.Is(t, "past a delay", advance(300), nil)
	st.Equal(t, "audit log", r.Audited(), []string{"advance"})
}

func TestAnAlterWithOneBadOptionChangesNothing(t *testing.T) {
	r := st.Open(t)
	r.Add(st.Logical("s", 100, r.AddFeed("p", 100).ID))
	options := []protocol.Option{{Name: "failover"}, {Name: "three_phase"}}

	err := r.Commands.Alter(t.Context(), nil, protocol.AlterSlot{Name: "s", Options: options})

	st.Refused(t, "an unknown option", err, protocol.InternalError)
	st.Equal(t, "failover", r.Slots.Record("s").Logical.Failover, false)
}

func TestAMirrorTakesOnlyAnIdleMirrorsSlot(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("standby", 3*segment))
	r.Add(catalog.Slot{Name: "second", Mirror: true, Flushed: 3 * segment})
	place := func(name protocol.SlotName) error {
		_, err := r.Commands.PlaceMirror(name)
		return err
	}
	running := r.Stream("second", 3*segment)

	st.Refused(t, "a standby's slot", place("standby"), protocol.DuplicateObject)
	st.Refused(t, "a running mirror's slot", place("second"), protocol.ObjectInUse)
	running.Close()
	st.Must(t, place("second"))
	st.Equal(t, "stored position", r.Stored("second").Flushed, segment)
}
