package integration

import (
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestAFirstRelayOnAnOlderCopyIsRefused(t *testing.T) {
	const refusal = "an older copy of what its mirror has"
	w := newWorld(t)
	publisher := w.Publisher()
	first := w.Relay(publisher, waitForMirror)
	copyOfFirst := func() string {
		dir := w.Path("copy")
		first.Stop()
		w.CopyDir(first.Dir, dir)
		first.Start()
		return dir
	}
	beforeTheMirror := copyOfFirst()
	mirror := w.Mirror(first, "second")
	takenOver(w, publisher, first, "s")
	beforeThePause := copyOfFirst()

	// No restart or crash of either is taken for that, also if the mirror misses some.
	hasSlot := func(name string) func(admin.Status) bool {
		return func(s admin.Status) bool {
			return slices.ContainsFunc(s.Slots, func(slot admin.Slot) bool { return string(slot.Name) == name })
		}
	}
	mirror.Kill()
	first.Crash()
	first.Stop()
	first.Start()
	mirror.Start()
	first.Await("has its mirror", func(s admin.Status) bool { return s.Mirror.Connected })
	first.Run("slot", "pause", "s")
	first.Run("slot", "create", "newer")
	mirror.Await("has the slot", hasSlot("newer"))
	first.AwaitFed(publisher.Insert(1))

	first.Stop()
	for _, older := range []string{beforeThePause, beforeTheMirror} {
		w.ReplaceDir(first.Dir, older)
		first.Launch()
		w.Until("the first exits, or is copied", func() bool {
			return !first.Running() || !hasSlot("newer")(mirror.Status())
		})
		if first.Running() {
			t.Fatal("the mirror has taken over the older state")
		}
		equal(t, "exit status", first.Wait(), 1)
		contains(t, first.Log(), refusal, "walrelay mirror promote")
	}

	// It stays refused without the mirror's word.
	mirror.Stop()
	refusals := strings.Count(first.Log(), refusal)
	first.Launch()
	equal(t, "exit status of another start", first.Wait(), 1)
	equal(t, "it says why again", strings.Count(first.Log(), refusal) > refusals, true)
	mirror.Start()
	mirror.Run("mirror", "promote")
	mirror.AwaitSlot("newer", "is kept", owned)
	mirror.AwaitSlot("s", "is still paused", func(s admin.Slot) bool { return s.Gate != nil && s.Gate.Paused })
	equal(t, "its queue", len(mirror.Queue("s")), 1)
}
