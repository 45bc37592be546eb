package archiver

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
)

// open returns the archiver of a relay whose upstream is down.
func open(t *testing.T, r *st.Relay, dir string) *Archiver {
	t.Helper()
	role, err := pair.Open(r.Config.Mirror, r.Spool, r.Log)
	st.Must(t, err)
	a, err := Open(t.Context(), Options{
		Settings: config.Archive{URL: config.ArchiveURL{Path: dir}}, Memory: feedback.MemoryBudget(64 << 20),
		Spool: r.Spool, Role: role, Cluster: clustertest.Open(t, r), Log: r.Log,
	})
	st.Must(t, err)
	t.Cleanup(a.Close)
	a.Feeds = r.Feeds
	return a
}

// flip changes a byte in the middle of the first or the last file that matches a pattern.
func flip(t *testing.T, pattern string, last bool) {
	t.Helper()
	files, err := filepath.Glob(pattern)
	st.Must(t, err)
	path := files[0]
	if last {
		path = files[len(files)-1]
	}
	content, err := os.ReadFile(path)
	st.Must(t, err)
	content[len(content)/2] ^= 0xff
	st.Must(t, os.WriteFile(path, content, 0o600))
}

func TestTheSpoolAndTheArchiveMendEachOther(t *testing.T) {
	r, dir := st.Open(t), t.TempDir()
	r.WriteWAL(3, time.Now())
	r.WriteWAL(3, time.Now())
	st.Must(t, open(t, r, dir).round(t.Context()))
	r.Close()
	flip(t, filepath.Join(dir, "wal", "*"), false)
	flip(t, filepath.Join(r.Config.DataDir, "wal", "*.sst"), true)
	r.Restart()
	a := open(t, r, dir)
	expectDamage := func(when string, inSpool, inArchive int) {
		t.Helper()
		_, spoolErr := r.Spool.Verify(t.Context(), func(_, _ uint64) {})
		found, _, err := a.Verify(t.Context(), func(uint64) {})
		st.Must(t, errors.Join(spoolErr, err))
		st.Equal(t, "damaged parts "+when, []int{len(r.Spool.Damage()), len(found)}, []int{inSpool, inArchive})
	}
	expectDamage("at first", 1, 1)

	st.Must(t, a.round(t.Context()))
	st.Equal(t, "the spool may give up its first segment", a.ArchivedWAL(r.Spool.WAL().View()).Has(st.Segment), false)
	has, err := a.RefillWAL(t.Context(), r.Spool.Damage()[0])
	st.Must(t, errors.Join(err, a.round(t.Context())))

	st.Equal(t, "the archive has kept what the spool lacked", has, true)
	expectDamage("in the end", 0, 0)
	st.Equal(t, "archived", a.ArchivedWAL(r.Spool.WAL().View()), feedback.Spans{{From: st.Segment, To: 7 * st.Segment}})
}
