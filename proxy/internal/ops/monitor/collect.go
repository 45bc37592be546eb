package monitor

import (
	"fmt"
	"strings"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

func (m scrape) status(s admin.Status) {
	systemID := ""
	if s.Spool.SystemID != 0 {
		systemID = fmt.Sprint(s.Spool.SystemID)
	}
	m.set(mBuildInfo, 1, s.Version)
	m.set(mInfo, 1, s.Name, systemID)
	m.set(mDroppedSlots, float64(len(s.DroppedSlots)))
	m.problems(s.Problems)
	m.upstream(s)
	m.spool(s)
	m.oldest(s.Oldest)
	m.failover(s)
	m.archive(s.Archive)
	m.settings(s.Settings)
	for _, feed := range s.Feeds {
		m.feed(s, feed)
	}
	for _, slot := range s.Slots {
		m.slot(slot)
	}
	for _, c := range s.Consumers {
		m.count(mConsumers, c.ApplicationName)
		if c.Slot == "" && c.FlushLSN != 0 {
			m.set(mConsumerLag, float64(c.LagBytes), c.ApplicationName)
		}
	}
}

func (m scrape) problems(list []admin.Problem) {
	m.set(mProblems, 0, string(admin.Warning))
	m.set(mProblems, 0, string(admin.Failure))
	for _, p := range list {
		m.count(mProblems, string(p.Level))
		m.set(mProblem, 1, string(p.Kind), string(p.Level), p.Subject, p.Cause, p.Remedy)
	}
}

func (m scrape) upstream(s admin.Status) {
	u := s.Upstream
	m.set(mUpstreamInfo, 1, u.Address, u.Ack)
	m.set(mUpstreamState, 1, u.State)
	m.timestamp(mUpstreamSince, u.Since)
	m.flag(mUpstreamConnected, u.Connected())
	m.flag(mUpstreamWarning, u.Warning != "")
	if lag, known := s.UpstreamLag(); known {
		m.set(mUpstreamLag, float64(lag))
	}
}

func (m scrape) spool(s admin.Status) {
	m.set(mSpoolSize, float64(s.Spool.SizeBytes))
	m.setKnown(mSpoolMaxSize, float64(s.Spool.MaxSizeBytes))
	m.set(mSpoolFree, float64(s.Spool.FreeBytes))
	m.set(mSpoolRoom, float64(s.Spool.Room()))
	m.set(mSpoolNeeded, float64(s.Needed()))
	m.setKnown(mSpoolStart, float64(s.Spool.StartLSN))
	m.timestamp(mSpoolStartTime, s.Spool.StartTime)
	m.setKnown(mSpoolEnd, float64(s.Spool.EndLSN))
	m.setKnown(mSpoolTimeline, float64(s.Spool.Timeline))
	m.set(mSpoolDamage, float64(len(s.Spool.Damage)))
}

func (m scrape) oldest(o admin.Oldest) {
	if o.LSN != 0 {
		m.set(mOldestLSN, float64(o.LSN))
		m.set(mOldestHolder, 1, "lsn", o.LSNHolder)
	}
	if o.Xmin != 0 {
		m.set(mOldestXID, float64(o.Xmin), "xmin")
		m.set(mOldestHolder, 1, "xmin", o.XminHolder)
	}
	if o.CatalogXmin != 0 {
		m.set(mOldestXID, float64(o.CatalogXmin), "catalog_xmin")
		m.set(mOldestHolder, 1, "catalog_xmin", o.CatalogXminHolder)
	}
}

func (m scrape) feed(s admin.Status, feed admin.Feed) {
	name := string(feed.Name)
	m.set(mFeedInfo, 1, name, feed.Database, strings.Join(feed.Publications, ","))
	m.set(mFeedState, 1, name, feed.State)
	m.set(mFeedSize, float64(feed.SizeBytes), name)
	m.set(mFeedSlots, float64(len(feed.Slots)), name)
	if lag, known := s.FeedLag(feed); known {
		m.set(mFeedLag, float64(lag), name)
	}
}

func (m scrape) slot(slot admin.Slot) {
	name := string(slot.Name)
	m.set(mSlotInfo, 1, name, slot.Type, slot.Database, string(slot.Feed))
	m.set(mSlotState, 1, name, string(slot.State))
	m.flag(mSlotActive, slot.Active, name)
	if slot.FlushLSN != 0 {
		m.set(mSlotLag, float64(slot.LagBytes), name)
	}
	if slot.FlushLSN != 0 && slot.Type == "logical" && slot.State != admin.Mirrored {
		m.set(mSlotLagSeconds, time.Duration(slot.Lag).Seconds(), name)
	}
	if gate := slot.Gate; gate != nil {
		m.set(mSlotGate, 1, name, gate.State)
		m.set(mSlotDelay, time.Duration(gate.Delay).Seconds(), name)
		m.set(mSlotDelayed, float64(slot.DelayedBytes), name)
	}
	if held := slot.OnUpstream; held != nil && held.RestartLSN != 0 {
		m.set(mSlotUpstreamHeld, float64(held.HeldBytes), name, held.Reason)
	}
	if parallel := slot.Parallel; parallel != nil {
		m.set(mSlotParallel, float64(parallel.Workers), name, parallel.State)
	}
	if slot.Resent != nil {
		m.set(mSlotResends, float64(slot.Resent.Times), name)
	}
}

func (m scrape) failover(s admin.Status) {
	if guard := s.Guard; guard != nil {
		m.set(mGuardHeld, float64(guard.HeldBytes))
		m.set(mGuardSafe, float64(guard.SafeLSN))
		m.flag(mGuardProblem, guard.Problem != "")
	}
	for _, standby := range s.Standbys {
		m.set(mStandbyState, 1, standby.Address, standby.State)
		for _, state := range []string{"ready", "waiting", "blocked"} {
			m.set(mStandbySlots, 0, standby.Address, state)
		}
		for _, slot := range standby.Slots {
			m.count(mStandbySlots, standby.Address, slot.State)
		}
	}
	if pair := s.Mirror; pair != nil {
		m.set(mMirrorInfo, 1, pair.Role, string(pair.Peer))
		m.flag(mMirrorConnected, pair.Connected)
		m.set(mMirrorGeneration, float64(pair.Generation))
		m.flag(mMirrorProblem, pair.Problem != "")
	}
	if s.IsMirror() {
		m.flag(mMirrorComplete, s.Mirror.Complete)
	}
}

func (m scrape) archive(a *admin.Archive) {
	if a == nil {
		return
	}
	m.set(mArchiveSize, float64(a.SizeBytes))
	m.set(mArchiveRequests, float64(a.Requests))
	m.set(mArchiveLag, 0)
	if !a.BehindSince.IsZero() {
		m.set(mArchiveLag, time.Since(a.BehindSince).Seconds())
	}
}

func (m scrape) settings(s admin.Settings) {
	m.timestamp(mSettingsLoaded, s.LoadedAt)
	m.flag(mSettingsValid, s.Problem == nil)
	m.set(mSettingsPending, float64(len(s.PendingRestart)))
	m.timestamp(mCertificateEnd, s.CertificateExpires)
}
