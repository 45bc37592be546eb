package feedlog_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

// stageNoise adds messages of those sizes, and returns their bytes and the stage's end.
func stageNoise(t *testing.T, s *feedlog.Stage, sizes ...int) (all []byte, end int64) {
	var w feedlog.StageWriter
	for _, size := range sizes {
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
		must(t, w.Add(s, feedlog.Entry{LSN: 7, Size: size, Data: data}, size > 100_000))
		all = append(all, data...)
	}
	end, err := w.Flush(s)
	must(t, err)
	return all, end
}

func readStage(s *feedlog.Stage, from, to int64) (all []byte, messages int, err error) {
	r, err := s.Read(from, to)
	if err != nil {
		return nil, 0, err
	}
	defer r.Close()
	for r.More() && err == nil {
		err = r.Next(func(e feedlog.Entry) error {
			all, messages = append(all, e.Data...), messages+min(e.Size, 1)
			return nil
		})
	}
	return all, messages, err
}

func TestAStageGivesBackEachBlockOrFails(t *testing.T) {
	fs := vfs.NewMem()
	log := spooltest.CreateFeed(t, spooltest.NewParts(t, fs))
	defer func() { must(t, log.Close()) }()
	s := log.NewStage(9)
	_, middle := stageNoise(t, s, 10, 20)
	want, end := stageNoise(t, s, 1, 90_000, 900_000, 30)

	got, messages, err := readStage(s, middle, end)
	if !bytes.Equal(got, want) || messages != 4 || err != nil || log.Staged() != uint64(end) {
		t.Errorf("got %d bytes in %d messages, %v; %d of %d are counted", len(got), messages, err, log.Staged(), end)
	}

	for _, at := range []int64{middle, middle + 5, end - 1} {
		f, err := fs.OpenReadWrite(spooltest.FilesLike(t, fs, "incoming", "stage-")[0], vfs.WriteCategoryUnspecified)
		must(t, err)
		sound := make([]byte, 1)
		_, err = f.ReadAt(sound, at)
		must(t, err)
		_, err = f.WriteAt([]byte{^sound[0]}, at)
		must(t, err)
		if _, _, err := readStage(s, middle, end); err == nil {
			t.Errorf("a changed byte at %d went unnoticed", at)
		}
		_, err = f.WriteAt(sound, at)
		must(t, err)
		must(t, f.Close())
	}
}

func TestAStageLastsForThoseWhoJoinedItInTime(t *testing.T) {
	log := spooltest.CreateFeed(t, spooltest.NewParts(t, vfs.NewMem()))
	defer func() { must(t, log.Close()) }()
	followed, other := log.NewStage(1), log.NewStage(2)
	for _, s := range []*feedlog.Stage{followed, other} {
		_, end := stageNoise(t, s, 100)
		log.Announce(feedlog.Event{Stage: s, To: end})
	}
	expect := func(when string, first *feedlog.Stage) {
		t.Helper()
		if e, _, _ := log.Event(0); e.Stage != first || (log.Staged() == 0) != (first == nil) {
			t.Errorf("%s: the first event is %+v, and %d bytes are staged", when, e, log.Staged())
		}
	}

	joined := followed.Join()
	followed.End()
	expect("after its end", followed)
	if !joined || followed.Join() {
		t.Error("a stage can be joined just while it is open")
	}
	followed.Leave()
	expect("after its reader has left", other)

	other.Join()
	before := log.View()
	log.LoseStages()
	expect("after the connection's end", nil)
	if !other.Lost() || followed.Lost() || log.View() == before {
		t.Error("the reader of a lost stage is not told")
	}
	other.Leave()
}
