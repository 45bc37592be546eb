package wal_test

import (
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

func TestALogSkipsOnlyPastItsEnd(t *testing.T) {
	walLog := begun(t, vfs.NewMem())
	spooltest.WriteWAL(t, walLog, segment+100, 0, time.Now())

	must(t, walLog.SkipTo(logStart+segment+200))
	if v := walLog.View(); v.Start() != logStart || v.End() != logStart+segment+100 {
		t.Fatalf("within its last segment, the log has become [%s, %s)", v.Start(), v.End())
	}

	must(t, walLog.SkipTo(logStart+5*segment+200))
	spooltest.WriteWAL(t, walLog, 300, 0, time.Now())
	v := walLog.View()
	if v.Start() != logStart+5*segment || v.End() != v.Start()+300 {
		t.Fatalf("the log has become [%s, %s)", v.Start(), v.End())
	}
	spooltest.CheckWAL(t, v)
}
