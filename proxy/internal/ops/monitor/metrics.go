package monitor

import "github.com/prometheus/client_golang/prometheus"

// The names and labels are a promise to users, and docs/monitoring.md lists them.
var (
	mHealthy   = gauge("healthy", "1 if the relay gave its status. Otherwise its other metrics are missing.")
	mReady     = gauge("ready", "1 if consumers can be served.")
	mBuildInfo = gauge("build_info", "The version of the program.", "version")
	mInfo      = gauge("info", "The relay's name, and the system identifier of its spool.", "name", "system_id")

	mProblems = gauge("problems", "How many problems of a level the relay has.", "level")
	mProblem  = gauge("problem", "A problem that the relay has.", "kind", "level", "subject", "cause", "remedy")

	mUpstreamInfo = gauge("upstream_info",
		"The server last reached, and the mode of acknowledgement in force.", "address", "ack")
	mUpstreamState = gauge("upstream_state", "The present state of the upstream connection.", "state")
	mUpstreamSince = gauge("upstream_state_change_timestamp_seconds",
		"When the upstream connection entered its state.")
	mUpstreamConnected = gauge("upstream_connected",
		"1 if the upstream is streaming, or reachable for a relay that takes no WAL.")
	mUpstreamLag     = gauge("upstream_lag_bytes", "WAL that the upstream was last known to have beyond the spool.")
	mUpstreamWarning = gauge("upstream_warning", "1 if the upstream may not be keeping what consumers need.")

	mSpoolSize      = gauge("spool_size_bytes", "Disk space that WAL and feeds take.")
	mSpoolMaxSize   = gauge("spool_max_size_bytes", "The limit on the spool's size.")
	mSpoolFree      = gauge("spool_free_bytes", "What the volume can still give the spool.")
	mSpoolRoom      = gauge("spool_room_bytes", "What the spool can grow by, within both its limit and its volume.")
	mSpoolNeeded    = gauge("spool_needed_bytes", "An estimate of the part of the spool that consumers hold.")
	mSpoolStart     = gauge("spool_start_lsn_bytes", "The start of the spool's WAL.")
	mSpoolStartTime = gauge("spool_start_timestamp_seconds", "When the oldest WAL in the spool was received.")
	mSpoolEnd       = gauge("spool_end_lsn_bytes", "The end of the spool's durable WAL.")
	mSpoolTimeline  = gauge("spool_timeline", "The timeline of the spool's end.")
	mSpoolDamage    = gauge("spool_damaged_ranges", "Parts of the spool that cannot be read.")

	mOldestLSN = gauge("oldest_lsn_bytes", "The oldest WAL that a consumer needs.")
	mOldestXID = gauge("oldest_xid",
		"The oldest xmin and catalog_xmin of all consumers, without their epoch.", "claim")
	mOldestHolder = gauge("oldest_holder_info", "Who holds the oldest LSN, xmin and catalog_xmin.", "claim", "holder")

	mFeedInfo  = gauge("feed_info", "What a feed streams.", "feed", "database", "publications")
	mFeedState = gauge("feed_state", "The present state of a feed.", "feed", "state")
	mFeedSize  = gauge("feed_size_bytes", "Disk space that a feed takes.", "feed")
	mFeedLag   = gauge("feed_lag_bytes", "WAL that the upstream has yet to decode for a feed.", "feed")
	mFeedSlots = gauge("feed_slots", "Slots that need a feed.", "feed")

	mSlotInfo   = gauge("slot_info", "What a slot is served from.", "slot", "type", "database", "feed")
	mSlotState  = gauge("slot_state", "The present state of a slot.", "slot", "state")
	mSlotActive = gauge("slot_active", "1 if a consumer uses a slot.", "slot")
	mSlotLag    = gauge("slot_lag_bytes",
		"WAL from a slot's flushed LSN to the upstream's position, net of its delay.", "slot")
	mSlotLagSeconds = gauge("slot_lag_seconds",
		"How long a logical slot's oldest unflushed position has been due.", "slot")
	mSlotGate    = gauge("slot_gate_state", "The present state of a slot's gate, if it has one.", "slot", "state")
	mSlotDelay   = gauge("slot_delay_seconds", "The delay in force at a slot's gate.", "slot")
	mSlotDelayed = gauge("slot_delayed_bytes", "WAL that a slot's delay does not let go yet.", "slot")
	mSlotResends = gauge("slot_resends",
		"How often a consumer has asked for the transaction that it seems to fail on.", "slot")
	mSlotParallel = gauge("slot_parallel_workers",
		"With how many workers a slot's subscriber may apply, and how its transactions are sent now.", "slot", "state")
	mSlotUpstreamHeld = gauge("slot_upstream_held_bytes",
		"WAL that a slot holds on the upstream, and why the slot is there.", "slot", "reason")
	mDroppedSlots = gauge("dropped_slots", "Dropped slots that can be restored.")

	mConsumers   = gauge("consumers", "Streams that are being served.", "application_name")
	mConsumerLag = gauge("consumer_lag_bytes",
		"The largest lag among the streams of this name that have no slot.", "application_name")

	mGuardHeld    = gauge("guard_held_bytes", "How far the feeds reach beyond what the failover guard lets through.")
	mGuardSafe    = gauge("guard_safe_lsn_bytes", "How far the failover guard lets changes through.")
	mGuardProblem = gauge("guard_problem", "1 if the failover guard has a problem.")
	mStandbyState = gauge("standby_state", "The present state of a server that the relay watches.", "standby", "state")
	mStandbySlots = gauge("standby_slots", "Slots that a standby should have, by their state there.", "standby", "state")

	mArchiveSize     = gauge("archive_size_bytes", "The bytes that the archive takes in its store.")
	mArchiveLag      = gauge("archive_lag_seconds", "How long the archive has lacked something that the relay has.")
	mArchiveRequests = gauge("archive_requests", "The requests to the archive's store since the relay started.")

	mMirrorInfo       = gauge("mirror_info", "The relay's part in a pair.", "role", "peer")
	mMirrorConnected  = gauge("mirror_connected", "1 if the other relay of the pair is in touch.")
	mMirrorComplete   = gauge("mirror_complete", "1 if this mirror has caught up, and can be promoted.")
	mMirrorGeneration = gauge("mirror_generation", "The promotions of mirrors that have led to this relay.")
	mMirrorProblem    = gauge("mirror_problem", "1 if the pair has a problem.")

	mSettingsLoaded  = gauge("settings_load_timestamp_seconds", "The start, or the last reload that succeeded.")
	mSettingsValid   = gauge("settings_last_reload_successful", "0 if the last reload was refused.")
	mSettingsPending = gauge("settings_pending_restart", "Settings whose new values only a restart applies.")
	mCertificateEnd  = gauge("certificate_expiry_timestamp_seconds",
		"When the certificate that consumers are shown, or one in its chain, ends.")
)

// allMetrics lists every metric that gauge has declared. It is complete once the package is initialized.
var allMetrics []*prometheus.Desc

func gauge(name, help string, labels ...string) *prometheus.Desc {
	desc := prometheus.NewDesc("walrelay_"+name, help, labels, nil)
	allMetrics = append(allMetrics, desc)
	return desc
}
