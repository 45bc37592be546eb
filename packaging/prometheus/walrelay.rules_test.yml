# For promtool test rules. Each alert fires for the instance a, and for b by another of its
# conditions. The instance quiet comes close, and must not fire.
rule_files: [walrelay.rules.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="walrelay", instance="a"}', values: 0x90}
      - {series: 'walrelay_healthy{instance="b"}', values: 0x90}
      - {series: 'up{job="walrelay", instance="quiet"}', values: 1x90}
      - {series: 'walrelay_healthy{instance="quiet"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayDown
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: walrelay}
            exp_annotations: {summary: "a does not answer, or cannot give its status"}
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: "b does not answer, or cannot give its status"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_ready{instance="a"}', values: 0x90}
      - {series: 'walrelay_healthy{instance="a"}', values: 1x90}
      - {series: 'walrelay_ready{instance="quiet"}', values: 0x90}
      - {series: 'walrelay_healthy{instance="quiet"}', values: 1x90}
      - {series: 'walrelay_mirror_info{instance="quiet", role="mirror"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayNotReady
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a refuses consumers"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_connected{instance="a"}', values: 0x90}
      - {series: 'walrelay_upstream_state{instance="a", state="connecting"}', values: 1x90}
      - {series: 'walrelay_upstream_connected{instance="quiet"}', values: 0x90}
      - {series: 'walrelay_upstream_state{instance="quiet", state="paused"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayUpstreamDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a is not streaming from its upstream"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_state{instance="a", state="halted"}', values: 1x90}
      - {series: 'walrelay_upstream_state{instance="quiet", state="streaming"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayUpstreamHalted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, state: halted}
            exp_annotations: {summary: "The upstream of a does not continue its spool, or two hosts are primaries"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_warning{instance="a"}', values: 1x90}
      - {series: 'walrelay_upstream_warning{instance="quiet"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelayUpstreamWarning
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The upstream of a may not be keeping what consumers need"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_lag_bytes{instance="a"}', values: 2147483648x90}
      - {series: 'walrelay_feed_lag_bytes{instance="a", feed="f1"}', values: 3221225472x90}
      - {series: 'walrelay_upstream_lag_bytes{instance="quiet"}', values: 1000x90}
    alert_rule_test:
      - alertname: WalrelayBehindUpstream
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a is 2GiB behind its upstream"}
          - exp_labels: {severity: warning, instance: a, feed: f1}
            exp_annotations: {summary: "a, feed f1, is 3GiB behind its upstream"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_state{instance="a", state="paused"}', values: 1 1 stale}
      - {series: 'walrelay_feed_state{instance="a", feed="f1", state="paused"}', values: 1x90}
      - {series: 'walrelay_feed_state{instance="b", feed="f1", state="paused"}', values: 1x90}
      - {series: 'walrelay_upstream_state{instance="quiet", state="streaming"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelaySpoolFull
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The spool of a is full, and WAL piles up on the upstream"}
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: "The spool of b is full, and WAL piles up on the upstream"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_spool_needed_bytes{instance="a"}', values: 900x90}
      - {series: 'walrelay_spool_size_bytes{instance="a"}', values: 1000x90}
      - {series: 'walrelay_spool_room_bytes{instance="a"}', values: 0x90}
      - {series: 'walrelay_spool_needed_bytes{instance="b"}', values: 0+10x90}
      - {series: 'walrelay_spool_size_bytes{instance="b"}', values: 0+10x90}
      - {series: 'walrelay_spool_room_bytes{instance="b"}', values: 1000-10x90}
      - {series: 'walrelay_spool_needed_bytes{instance="quiet"}', values: 10x90}
      - {series: 'walrelay_spool_size_bytes{instance="quiet"}', values: 700+10x90}
      - {series: 'walrelay_spool_room_bytes{instance="quiet"}', values: 300-10x90}
    alert_rule_test:
      - alertname: WalrelaySpoolFillingUp
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Consumers hold 900B on a, and will soon fill its spool"}
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "Consumers hold 300B on b, and will soon fill its spool"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_spool_free_bytes{instance="a"}', values: 1000-10x90}
      - {series: 'walrelay_spool_room_bytes{instance="a"}', values: 1000-10x90}
      - {series: 'walrelay_spool_free_bytes{instance="quiet"}', values: 1000-10x90}
      - {series: 'walrelay_spool_room_bytes{instance="quiet"}', values: 500-10x90}
    alert_rule_test:
      - alertname: WalrelayVolumeFillingUp
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The volume of a has 700B left, and will be full before the spool is"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_spool_damaged_ranges{instance="a"}', values: 1x90}
      - {series: 'walrelay_spool_damaged_ranges{instance="quiet"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelaySpoolDamaged
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "Part of the spool of a cannot be read"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_feed_state{instance="a", feed="f1", state="failed"}', values: 1x90}
      - {series: 'walrelay_feed_state{instance="quiet", feed="f1", state="retired"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayFeedFailed
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, feed: f1, state: failed}
            exp_annotations: {summary: "Feed f1 on a has failed"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_feed_state{instance="a", feed="f1", state="connecting"}', values: 1x90}
      - {series: 'walrelay_upstream_connected{instance="a"}', values: 1x90}
      - {series: 'walrelay_feed_state{instance="quiet", feed="f1", state="connecting"}', values: 1x90}
      - {series: 'walrelay_upstream_connected{instance="quiet"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelayFeedDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, feed: f1, state: connecting}
            exp_annotations: {summary: "Feed f1 on a is not streaming, though the upstream is there"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_feed_state{instance="a", feed="f1", state="set_aside"}', values: 1x90}
      - {series: 'walrelay_feed_state{instance="quiet", feed="f1", state="streaming"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayFeedSetAside
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, feed: f1, state: set_aside}
            exp_annotations: {summary: "Feed f1 on a has transactions that a promotion lost"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_state{instance="a", slot="s", state="invalidated"}', values: 1x90}
      - {series: 'walrelay_slot_state{instance="a", slot="t", state="diverged"}', values: 1x90}
      - {series: 'walrelay_slot_state{instance="quiet", slot="s", state="owned"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelaySlotLost
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, slot: s, state: invalidated}
            exp_annotations: {summary: "Slot s on a is invalidated"}
          - exp_labels: {severity: critical, instance: a, slot: t, state: diverged}
            exp_annotations: {summary: "Slot t on a is diverged"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_active{instance="a", slot="s"}', values: 0x90}
      - {series: 'walrelay_slot_state{instance="a", slot="s", state="owned"}', values: 1x90}
      - {series: 'walrelay_slot_active{instance="quiet", slot="s"}', values: 0x90}
      - {series: 'walrelay_slot_state{instance="quiet", slot="s", state="mirrored"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelaySlotInactive
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, slot: s}
            exp_annotations: {summary: "Slot s on a has no consumer"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_lag_bytes{instance="a", slot="s"}', values: 2147483648x90}
      - {series: 'walrelay_slot_active{instance="a", slot="s"}', values: 1x90}
      - {series: 'walrelay_slot_lag_seconds{instance="a", slot="t"}', values: 1000x90}
      - {series: 'walrelay_slot_active{instance="a", slot="t"}', values: 1x90}
      - {series: 'walrelay_slot_lag_bytes{instance="quiet", slot="s"}', values: 2147483648x90}
      - {series: 'walrelay_slot_active{instance="quiet", slot="s"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelaySlotLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, slot: s}
            exp_annotations: {summary: "The consumer of slot s on a is far behind"}
          - exp_labels: {severity: warning, instance: a, slot: t}
            exp_annotations: {summary: "The consumer of slot t on a is far behind"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_gate_state{instance="a", slot="s", state="held"}', values: 1x90}
      - {series: 'walrelay_slot_gate_state{instance="quiet", slot="s", state="delayed"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelaySlotHeld
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, slot: s, state: held}
            exp_annotations: {summary: "Slot s on a is held before a transaction, and waits for an operator"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_resends{instance="a", slot="s"}', values: 3x90}
      - {series: 'walrelay_slot_resends{instance="quiet", slot="s"}', values: 3 stale}
    alert_rule_test:
      - alertname: WalrelayConsumerFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, slot: s}
            exp_annotations: {summary: "The consumer of slot s on a keeps failing on one transaction"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_oldest_xid{instance="a", claim="xmin"}', values: 900x90}
      - {series: 'walrelay_oldest_holder_info{instance="a", claim="xmin", holder="s"}', values: 1x90}
      - {series: 'walrelay_oldest_xid{instance="a", claim="catalog_xmin"}', values: 800+1x90}
      - {series: 'walrelay_oldest_holder_info{instance="a", claim="catalog_xmin", holder="t"}', values: 1x90}
      - {series: 'walrelay_spool_end_lsn_bytes{instance="a"}', values: 0+16777216x90}
      - {series: 'walrelay_oldest_xid{instance="quiet", claim="xmin"}', values: 900x90}
      - {series: 'walrelay_oldest_holder_info{instance="quiet", claim="xmin", holder="s"}', values: 1x90}
      - {series: 'walrelay_spool_end_lsn_bytes{instance="quiet"}', values: 0+100x90}
    alert_rule_test:
      - alertname: WalrelayXminStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, claim: xmin, holder: s}
            exp_annotations: {summary: "s on a has held the same xmin for an hour, which holds back VACUUM"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_guard_held_bytes{instance="a"}', values: 50x90}
      - {series: 'walrelay_guard_safe_lsn_bytes{instance="a"}', values: 100x90}
      - {series: 'walrelay_guard_problem{instance="b"}', values: 1x90}
      - {series: 'walrelay_guard_held_bytes{instance="quiet"}', values: 50x90}
      - {series: 'walrelay_guard_safe_lsn_bytes{instance="quiet"}', values: 100+100x90}
    alert_rule_test:
      - alertname: WalrelayGuardStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The failover guard of a keeps changes from logical consumers, or has a problem"}
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "The failover guard of b keeps changes from logical consumers, or has a problem"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_standby_state{instance="a", standby="db2", state="unreachable"}', values: 1x90}
      - {series: 'walrelay_standby_slots{instance="a", standby="db3", state="blocked"}', values: 1x90}
      - {series: 'walrelay_standby_slots{instance="quiet", standby="db2", state="ready"}', values: 2x90}
      - {series: 'walrelay_standby_slots{instance="quiet", standby="db2", state="blocked"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelayStandbyNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, standby: db2}
            exp_annotations: {summary: "Standby db2 of a is unreachable, or lacks slots for a promotion"}
          - exp_labels: {severity: warning, instance: a, standby: db3}
            exp_annotations: {summary: "Standby db3 of a is unreachable, or lacks slots for a promotion"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_mirror_connected{instance="a"}', values: 0x90}
      - {series: 'walrelay_mirror_info{instance="a", role="first", peer="second"}', values: 1x90}
      - {series: 'walrelay_mirror_connected{instance="b"}', values: 0x90}
      - {series: 'walrelay_mirror_info{instance="b", role="mirror"}', values: 1x90}
      - {series: 'walrelay_mirror_connected{instance="quiet"}', values: 0x90}
      - {series: 'walrelay_mirror_info{instance="quiet", role="first"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayMirrorDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a has lost the other relay of its pair"}
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: "b has lost the other relay of its pair"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_mirror_problem{instance="a"}', values: 1x90}
      - {series: 'walrelay_mirror_complete{instance="b"}', values: 0x90}
      - {series: 'walrelay_mirror_problem{instance="quiet"}', values: 0x90}
      - {series: 'walrelay_mirror_complete{instance="quiet"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayMirrorUnsafe
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The pair of a has a problem, or its mirror has not caught up"}
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "The pair of b has a problem, or its mirror has not caught up"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_settings_last_reload_successful{instance="a"}', values: 0x90}
      - {series: 'walrelay_settings_last_reload_successful{instance="quiet"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayReloadRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a refused its new settings, and may not start with them"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_settings_pending_restart{instance="a"}', values: 2x90}
      - {series: 'walrelay_settings_pending_restart{instance="quiet"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelayRestartPending
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: "a has settings that only a restart applies"}

  - interval: 1m
    input_series:
      - {series: 'walrelay_certificate_expiry_timestamp_seconds{instance="a"}', values: 1123200x90}
      - {series: 'walrelay_certificate_expiry_timestamp_seconds{instance="quiet"}', values: 1296000x90}
    alert_rule_test:
      - alertname: WalrelayCertificateExpiring
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The certificate of a has less than 14 days left"}
