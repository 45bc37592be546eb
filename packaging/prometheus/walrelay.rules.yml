# Alerts for walrelay. The relay decides what is wrong, and these rules say how long each kind of problem may last.
# An alert's summary is the problem's cause, and its description the remedy. See docs/monitoring.md.
groups:
  - name: walrelay
    rules:
      # Only this rule depends on the name of the scrape job.
      - alert: WalrelayDown
        expr: up{job="walrelay"} == 0 or walrelay_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or cannot give its status"
          description: "Read its log. Start it again, or promote its mirror."

      # A problem's words can change while it lasts, and that must not restart an alert. So alerts go by this series,
      # and look the words up. It has a label for the slot, the feed or the standby, to route by.
      - record: walrelay:problem
        expr: |
          label_replace(label_replace(label_replace(
            max without (level, cause, remedy) (walrelay_problem),
            "slot", "$1", "subject", "slot ([^ ]+).*"),
            "feed", "$1", "subject", "feed (.+)"),
            "standby", "$2", "subject", "(standby|slot [^ ]+ on) (.+)")

      - alert: WalrelayNotReady
        expr: walrelay:problem{kind="not_serving"}
        for: 2m
        labels: {severity: critical}
        annotations: &words
          summary: >-
            {{ $labels.instance }}: {{ $q := printf "walrelay_problem{job=%q, instance=%q, kind=%q, subject=%q}" $labels.job $labels.instance $labels.kind $labels.subject -}}
            {{ with printf "%s or on () last_over_time(%s[6m])" $q $q | query }}{{ first . | label "cause" }}{{ end }}
          description: >-
            {{ $q := printf "walrelay_problem{job=%q, instance=%q, kind=%q, subject=%q}" $labels.job $labels.instance $labels.kind $labels.subject -}}
            {{ with printf "%s or on () last_over_time(%s[6m])" $q $q | query }}{{ first . | label "remedy" }}{{ end }}
      - alert: WalrelayUpstreamDown
        expr: walrelay:problem{kind="upstream_down"}
        for: 2m
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelayUpstreamHalted
        expr: walrelay:problem{kind="upstream_halted"}
        for: 1m
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelayUpstreamWarning
        expr: walrelay:problem{kind="upstream_warning"}
        for: 10m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayBehindUpstream
        expr: walrelay:problem{kind="behind_upstream"}
        for: 15m
        labels: {severity: warning}
        annotations: *words

      # A spool that was full resumes and pauses by turns, so this looks back.
      - alert: WalrelaySpoolFull
        expr: max_over_time(walrelay:problem{kind=~"spool_full|slot_parked"}[5m])
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelaySpoolFillingUp
        expr: walrelay:problem{kind="spool_filling"}
        for: 5m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelaySpoolDamaged
        expr: walrelay:problem{kind="spool_damaged"}
        labels: {severity: critical}
        annotations: *words

      - alert: WalrelayFeedFailed
        expr: walrelay:problem{kind="feed_failed"}
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelayFeedDown
        expr: walrelay:problem{kind="feed_down"} and on (job, instance) walrelay_upstream_connected == 1
        for: 10m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayFeedSetAside
        expr: walrelay:problem{kind="feed_set_aside"}
        labels: {severity: warning}
        annotations: *words

      - alert: WalrelaySlotLost
        expr: walrelay:problem{kind="slot_lost"}
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelaySlotInactive
        expr: walrelay:problem{kind="slot_inactive"}
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelaySlotLagging
        expr: walrelay:problem{kind="slot_lagging"}
        for: 15m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelaySlotHeld
        expr: walrelay:problem{kind="slot_held"}
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayConsumerFailing
        expr: walrelay:problem{kind="consumer_failing"}
        for: 2m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayXminStuck
        expr: walrelay:problem{kind="xmin_stuck"}
        for: 5m
        labels: {severity: warning}
        annotations: *words

      - alert: WalrelayGuardStuck
        expr: walrelay:problem{kind="guard_stuck"}
        for: 5m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayStandbyNotReady
        expr: walrelay:problem{kind=~"standby_not_ready|feed_not_copied"}
        for: 15m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayMirrorDown
        expr: walrelay:problem{kind="mirror_down"}
        for: 2m
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelayMirrorUnsafe
        expr: walrelay:problem{kind="mirror_unsafe"}
        for: 30m
        labels: {severity: warning}
        annotations: *words

      - alert: WalrelayReloadRefused
        expr: walrelay:problem{kind="reload_refused"}
        for: 5m
        labels: {severity: warning}
        annotations: *words
      - alert: WalrelayRestartPending
        expr: walrelay:problem{kind="restart_pending"}
        for: 1h
        labels: {severity: info}
        annotations: *words
      - alert: WalrelayCertificateExpiring
        expr: walrelay:problem{kind="certificate_expiring"}
        labels: {severity: warning}
        annotations: *words

      # The next two rules cover every kind that has no rule above.
      - record: walrelay:other_problem
        expr: |
          walrelay:problem{
            kind!~"not_serving|upstream_down|upstream_halted|upstream_warning|behind_upstream|spool_full",
            kind!~"spool_filling|spool_damaged|feed_failed|feed_down|feed_set_aside|slot_lost",
            kind!~"slot_inactive|slot_lagging|slot_held|consumer_failing|xmin_stuck|guard_stuck",
            kind!~"standby_not_ready|feed_not_copied|mirror_down|mirror_unsafe|reload_refused|restart_pending",
            kind!~"certificate_expiring|slot_parked",
          }
      - alert: WalrelayFailure
        expr: walrelay:other_problem and on (job, instance, kind, subject) walrelay_problem{level="failure"}
        for: 2m
        labels: {severity: critical}
        annotations: *words
      - alert: WalrelayWarning
        expr: walrelay:other_problem and on (job, instance, kind, subject) walrelay_problem{level="warning"}
        for: 15m
        labels: {severity: warning}
        annotations: *words

      # These two are forecasts, which need the history that Prometheus has. Nothing is wrong yet.
      - alert: WalrelaySpoolWillFill
        expr: |
          walrelay_spool_needed_bytes > 0.2 * (walrelay_spool_size_bytes + walrelay_spool_room_bytes)
          and predict_linear(walrelay_spool_needed_bytes[30m], 4 * 3600) > walrelay_spool_size_bytes + walrelay_spool_room_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Consumers hold {{ $value | humanize1024 }}B on {{ $labels.instance }}, and will soon fill its spool"
          description: "Let the slot that is furthest behind catch up, drop it, or raise spool.max_size."
      - alert: WalrelayVolumeFillingUp
        expr: |
          walrelay_spool_free_bytes <= walrelay_spool_room_bytes
          and predict_linear(walrelay_spool_free_bytes[30m], 4 * 3600) <= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The volume of {{ $labels.instance }} has {{ $value | humanize1024 }}B left, and will be full before the spool is"
          description: "Free or grow the volume, or lower spool.max_size."
