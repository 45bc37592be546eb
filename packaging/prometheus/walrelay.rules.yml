# Alerts for walrelay. docs/monitoring.md says what to do about each.
# Only the first depends on the name of the scrape job.
groups:
  - name: walrelay
    rules:
      - alert: WalrelayDown
        expr: up{job="walrelay"} == 0 or walrelay_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or cannot give its status"
      - alert: WalrelayNotReady
        expr: walrelay_ready == 0 and walrelay_healthy == 1 unless on (job, instance) walrelay_mirror_info{role="mirror"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses consumers"
      - alert: WalrelayUpstreamDown
        expr: walrelay_upstream_connected == 0 unless on (job, instance) walrelay_upstream_state{state=~"paused|halted"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not streaming from its upstream"
      - alert: WalrelayUpstreamHalted
        expr: walrelay_upstream_state{state="halted"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The upstream of {{ $labels.instance }} does not continue its spool, or two hosts are primaries"
      - alert: WalrelayUpstreamWarning
        expr: walrelay_upstream_warning == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The upstream of {{ $labels.instance }} may not be keeping what consumers need"
      - alert: WalrelayBehindUpstream
        expr: walrelay_upstream_lag_bytes > 2^30 or walrelay_feed_lag_bytes > 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}{{ with $labels.feed }}, feed {{ . }},{{ end }} is {{ $value | humanize1024 }}B behind its upstream"

      # A spool that was full resumes and pauses by turns, so this looks back.
      - alert: WalrelaySpoolFull
        expr: |
          max without (state, feed) (
            max_over_time(walrelay_upstream_state{state="paused"}[5m]) or max_over_time(walrelay_feed_state{state="paused"}[5m])
          )
        labels: {severity: critical}
        annotations:
          summary: "The spool of {{ $labels.instance }} is full, and WAL piles up on the upstream"
      # Size alone is no sign: what is there only for spool.retain gives way at the limit.
      - alert: WalrelaySpoolFillingUp
        expr: |
          walrelay_spool_needed_bytes > 0.8 * (walrelay_spool_size_bytes + walrelay_spool_room_bytes)
          or (
            walrelay_spool_needed_bytes > 0.2 * (walrelay_spool_size_bytes + walrelay_spool_room_bytes)
            and predict_linear(walrelay_spool_needed_bytes[30m], 4 * 3600) > walrelay_spool_size_bytes + walrelay_spool_room_bytes
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Consumers hold {{ $value | humanize1024 }}B on {{ $labels.instance }}, and will soon fill its spool"
      - alert: WalrelayVolumeFillingUp
        expr: |
          walrelay_spool_free_bytes <= walrelay_spool_room_bytes
          and predict_linear(walrelay_spool_free_bytes[30m], 4 * 3600) <= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The volume of {{ $labels.instance }} has {{ $value | humanize1024 }}B left, and will be full before the spool is"
      - alert: WalrelaySpoolDamaged
        expr: walrelay_spool_damaged_ranges > 0
        labels: {severity: critical}
        annotations:
          summary: "Part of the spool of {{ $labels.instance }} cannot be read"

      - alert: WalrelayFeedFailed
        expr: walrelay_feed_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Feed {{ $labels.feed }} on {{ $labels.instance }} has failed"
      - alert: WalrelayFeedDown
        expr: walrelay_feed_state{state=~"creating|connecting"} == 1 and on (job, instance) walrelay_upstream_connected == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Feed {{ $labels.feed }} on {{ $labels.instance }} is not streaming, though the upstream is there"
      - alert: WalrelayFeedSetAside
        expr: walrelay_feed_state{state="set_aside"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Feed {{ $labels.feed }} on {{ $labels.instance }} has transactions that a promotion lost"

      - alert: WalrelaySlotLost
        expr: walrelay_slot_state{state=~"invalidated|diverged"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} is {{ $labels.state }}"
      - alert: WalrelaySlotInactive
        expr: walrelay_slot_active == 0 and ignoring (state) walrelay_slot_state{state=~"owned|taking_over|releasing"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} has no consumer"
      - alert: WalrelaySlotLagging
        expr: (walrelay_slot_lag_bytes > 2^30 or walrelay_slot_lag_seconds > 900) and walrelay_slot_active == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The consumer of slot {{ $labels.slot }} on {{ $labels.instance }} is far behind"
      - alert: WalrelaySlotHeld
        expr: walrelay_slot_gate_state{state="held"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} is held before a transaction, and waits for an operator"
      - alert: WalrelayConsumerFailing
        expr: walrelay_slot_resends > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The consumer of slot {{ $labels.slot }} on {{ $labels.instance }} keeps failing on one transaction"
      # On an idle primary an xmin stands still without harm.
      - alert: WalrelayXminStuck
        expr: |
          (walrelay_oldest_xid == walrelay_oldest_xid offset 1h)
          * on (job, instance, claim) group_left (holder) walrelay_oldest_holder_info
          and on (job, instance) delta(walrelay_spool_end_lsn_bytes[1h]) > 2^28
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.holder }} on {{ $labels.instance }} has held the same {{ $labels.claim }} for an hour, which holds back VACUUM"

      - alert: WalrelayGuardStuck
        expr: walrelay_guard_problem == 1 or (walrelay_guard_held_bytes > 0 and changes(walrelay_guard_safe_lsn_bytes[5m]) == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The failover guard of {{ $labels.instance }} keeps changes from logical consumers, or has a problem"
      - alert: WalrelayStandbyNotReady
        expr: |
          max without (state) (
            walrelay_standby_state{state=~"connecting|unreachable"} == 1 or walrelay_standby_slots{state!="ready"} > 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Standby {{ $labels.standby }} of {{ $labels.instance }} is unreachable, or lacks slots for a promotion"
      - alert: WalrelayMirrorDown
        expr: |
          walrelay_mirror_connected == 0
          and on (job, instance) (walrelay_mirror_info{peer!=""} or walrelay_mirror_info{role="mirror"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost the other relay of its pair"
      - alert: WalrelayMirrorUnsafe
        expr: walrelay_mirror_problem == 1 or walrelay_mirror_complete == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The pair of {{ $labels.instance }} has a problem, or its mirror has not caught up"

      - alert: WalrelayReloadRefused
        expr: walrelay_settings_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its new settings, and may not start with them"
      - alert: WalrelayRestartPending
        expr: walrelay_settings_pending_restart > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has settings that only a restart applies"
      - alert: WalrelayCertificateExpiring
        expr: walrelay_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} has less than 14 days left"
