package commit

import (
	"context"
	"errors"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

var errAbsent, errDisk = errors.New("the mirror is absent"), errors.New("the disk has failed")

type mirrorFunc func() error

func (f mirrorFunc) Await(context.Context) error { return f() }

func TestEachKindOfChangeWaitsAsItAsks(t *testing.T) {
	for name, c := range map[string]struct {
		wait Wait
		// fails has the error of each step that fails, by the step's number.
		fails  map[int]error
		steps  string
		err    error
		warned bool
	}{
		"local":                 {wait: Local, steps: "store"},
		"local, not stored":     {wait: Local, fails: map[int]error{1: errDisk}, steps: "store", err: errDisk},
		"mirrored":              {wait: Mirrored, steps: "store await"},
		"mirrored, not stored":  {wait: Mirrored, fails: map[int]error{1: errDisk}, steps: "store", err: errDisk},
		"mirrored, no mirror":   {wait: Mirrored, fails: map[int]error{2: errAbsent}, steps: "store await", warned: true},
		"confirmed":             {wait: Confirmed, steps: "await store await"},
		"confirmed, no mirror":  {wait: Confirmed, fails: map[int]error{1: errAbsent}, steps: "await", err: errAbsent},
		"confirmed, not stored": {wait: Confirmed, fails: map[int]error{2: errDisk}, steps: "await store", err: errDisk},
		"confirmed, the mirror leaves": {
			wait: Confirmed, fails: map[int]error{3: errAbsent}, steps: "await store await", err: errAbsent,
		},
	} {
		t.Run(name, func(t *testing.T) {
			var steps []string
			step := func(name string) func() error {
				return func() error {
					steps = append(steps, name)
					return c.fails[len(steps)]
				}
			}
			core, logs := observer.New(zap.WarnLevel)
			ctx, receipt := WithReceipt(t.Context())

			err := Path{Mirror: mirrorFunc(step("await")), Log: zap.New(core)}.Do(ctx, c.wait, step("store"))

			if got := strings.Join(steps, " "); got != c.steps || !errors.Is(err, c.err) {
				t.Errorf("got the steps %q and %v, want %q and %v", got, err, c.steps, c.err)
			}
			if (receipt.Warning() != "") != c.warned || (logs.Len() > 0) != c.warned {
				t.Errorf("the receipt says %q, and the log has %d warnings", receipt.Warning(), logs.Len())
			}
		})
	}
}

func TestARelayThatCanHaveNoMirrorOnlyStores(t *testing.T) {
	for _, wait := range []Wait{Local, Mirrored, Confirmed} {
		stores := 0
		err := Path{}.Do(t.Context(), wait, func() error {
			stores++
			return nil
		})
		if err != nil || stores != 1 {
			t.Errorf("wait %d: %d stores, and %v", wait, stores, err)
		}
	}
}

func TestAReceiptHasOnlyItsOwnCommandsWarning(t *testing.T) {
	answer := errAbsent
	path := Path{Mirror: mirrorFunc(func() error { return answer }), Log: zap.NewNop()}
	change := func(ctx context.Context) {
		if err := path.Do(ctx, Mirrored, func() error { return nil }); err != nil {
			t.Fatal(err)
		}
	}
	unlucky, unluckyReceipt := WithReceipt(t.Context())
	lucky, luckyReceipt := WithReceipt(t.Context())

	change(unlucky)
	change(t.Context()) // A change needs no receipt.
	answer = nil
	change(lucky)

	if !strings.Contains(unluckyReceipt.Warning(), errAbsent.Error()) || luckyReceipt.Warning() != "" {
		t.Errorf("the receipts say %q and %q", unluckyReceipt.Warning(), luckyReceipt.Warning())
	}
}

// permitSteps refuses the step of that name.
type permitSteps string

var errMayTakeOver = errors.New("the mirror may take over")

func (p permitSteps) step(name string) error {
	if string(p) == name {
		return errMayTakeOver
	}
	return nil
}

func (p permitSteps) BeforeChange(context.Context) error  { return p.step("before") }
func (p permitSteps) WithoutMirror(context.Context) error { return p.step("after") }

func TestNoChangeIsConfirmedWithoutAMirrorThatMayTakeOver(t *testing.T) {
	for refused, want := range map[permitSteps]struct {
		stored bool
		err    error
	}{"before": {false, errMayTakeOver}, "after": {true, errMayTakeOver}, "neither": {true, nil}} {
		path, stored := Path{Mirror: mirrorFunc(func() error { return errAbsent }), Permit: refused, Log: zap.NewNop()}, false

		err := path.Do(t.Context(), Mirrored, func() error { stored = true; return nil })

		if stored != want.stored || !errors.Is(err, want.err) {
			t.Errorf("%s: stored is %t, with %v", refused, stored, err)
		}
	}
}
