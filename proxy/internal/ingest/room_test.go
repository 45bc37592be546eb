package ingest

import (
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/walrelay/walrelay/protocol"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

// volume is cramped as it was when it was last measured.
type volume struct{ full, measuredFull atomic.Bool }

func (v *volume) Cramped() bool { return v.measuredFull.Load() }

func (v *volume) FreeSpace() (uint64, error) {
	v.measuredFull.Store(v.full.Load())
	return 0, nil
}

func TestRoomNamesTheLimitThatIsReached(t *testing.T) {
	type state struct{ full, byVolume, cramped bool }
	for s, want := range map[state]error{
		{}:                           nil,
		{byVolume: true}:             nil,
		{full: true}:                 errSpoolFull,
		{full: true, byVolume: true}: errVolumeFull,
		{cramped: true}:              errVolumeFull,
		{full: true, cramped: true}:  errVolumeFull,
	} {
		var v volume
		v.measuredFull.Store(s.cramped)
		room := NewRoom(&v)
		room.Set(s.full, s.byVolume)

		st.Is(t, fmt.Sprintf("%+v", s), room.Full(), want)
		st.Equal(t, "NoRoom", NoRoom(room.Full()), want != nil)
	}
	st.Is(t, "a stream without a room", (*Room)(nil).Full(), nil)
	st.Equal(t, "NoRoom of the upstream's own full disk", NoRoom(protocol.Errorf(protocol.DiskFull, "full")), false)
}

func TestRoomWaitsForRetentionAndMeasuresTheVolumeItself(t *testing.T) {
	for _, volumeAfter := range []time.Duration{time.Second, time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			const retentionAfter = 10 * time.Second
			var v volume
			v.full.Store(true)
			room, began := NewRoom(&v), time.Now()
			room.Set(true, false)
			time.AfterFunc(volumeAfter, func() { v.full.Store(false) })
			time.AfterFunc(retentionAfter, func() { room.Set(false, false) })

			room.Wait(t.Context())

			st.Equal(t, "waited", time.Since(began).Round(time.Second), max(volumeAfter, retentionAfter))
		})
	}
}

func TestAWaitForRoomEndsWithItsContext(t *testing.T) {
	room := NewRoom(new(volume))
	room.Set(true, false)

	room.Wait(st.Impatient()) // The test hangs if the wait goes on.

	st.Is(t, "room afterwards", room.Full(), errSpoolFull)
}
