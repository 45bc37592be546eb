# For promtool test rules. The instance quiet comes close to an alert, and must not fire it.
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
            exp_annotations: {summary: "a does not answer, or cannot give its status", description: "Read its log. Start it again, or promote its mirror."}
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: "b does not answer, or cannot give its status", description: "Read its log. Start it again, or promote its mirror."}

  # Each kind with a rule of its own fires that rule, and neither of the two for other kinds.
  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_connected{instance="a"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="not_serving", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="upstream_down", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="upstream_halted", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="upstream_warning", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="behind_upstream", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="spool_full", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="spool_filling", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="spool_damaged", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="feed_failed", level="warning", subject="feed f1", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="feed_down", level="warning", subject="feed f1", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="feed_set_aside", level="warning", subject="feed f1", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="slot_lost", level="warning", subject="slot s", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="slot_inactive", level="warning", subject="slot s", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="slot_lagging", level="warning", subject="slot s", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="slot_held", level="warning", subject="slot s", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="consumer_failing", level="warning", subject="slot s", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="xmin_stuck", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="guard_stuck", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="standby_not_ready", level="warning", subject="standby db2", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="feed_not_copied", level="warning", subject="slot f1 on db2", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="mirror_down", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="mirror_unsafe", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="reload_refused", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="restart_pending", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="certificate_expiring", level="warning", subject="x", cause="c", remedy="r"}', values: 1x90}
    alert_rule_test:
      - alertname: WalrelayNotReady
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: not_serving, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayUpstreamDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: upstream_down, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayUpstreamHalted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: upstream_halted, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayUpstreamWarning
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: upstream_warning, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayBehindUpstream
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: behind_upstream, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySpoolFull
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: spool_full, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySpoolFillingUp
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: spool_filling, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySpoolDamaged
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: spool_damaged, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayFeedFailed
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: feed_failed, subject: feed f1, feed: f1}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayFeedDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: feed_down, subject: feed f1, feed: f1}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayFeedSetAside
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: feed_set_aside, subject: feed f1, feed: f1}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySlotLost
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: slot_lost, subject: slot s, slot: s}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySlotInactive
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: slot_inactive, subject: slot s, slot: s}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySlotLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: slot_lagging, subject: slot s, slot: s}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelaySlotHeld
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: slot_held, subject: slot s, slot: s}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayConsumerFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: consumer_failing, subject: slot s, slot: s}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayXminStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: xmin_stuck, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayGuardStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: guard_stuck, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayStandbyNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: standby_not_ready, subject: standby db2, standby: db2}
            exp_annotations: {summary: "a: c", description: r}
          - exp_labels: {severity: warning, instance: a, kind: feed_not_copied, subject: slot f1 on db2, slot: f1, standby: db2}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayMirrorDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: mirror_down, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayMirrorUnsafe
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: mirror_unsafe, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayReloadRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: reload_refused, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayRestartPending
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: info, instance: a, kind: restart_pending, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayCertificateExpiring
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: certificate_expiring, subject: x}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayWarning
        eval_time: 1h
      - alertname: WalrelayFailure
        eval_time: 1h

  - interval: 1m
    input_series:
      - {series: 'walrelay_problem{instance="a", kind="stale_verifier", level="failure", subject="role \"x", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="a", kind="setup_role", level="warning", subject="db1", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_problem{instance="quiet", kind="slot_missing", level="warning", subject="slot s", cause="c", remedy="r"}', values: 1x10 stale}
    alert_rule_test:
      - alertname: WalrelayFailure
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: stale_verifier, subject: 'role "x'}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayWarning
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: setup_role, subject: db1}
            exp_annotations: {summary: "a: c", description: r}

  # A new cause does not restart the wait. A spool that was full just now keeps its words.
  - interval: 1m
    input_series:
      - {series: 'walrelay_problem{instance="a", kind="upstream_down", level="warning", subject="upstream", cause="refused", remedy="r"}', values: 1 stale}
      - {series: 'walrelay_problem{instance="a", kind="upstream_down", level="failure", subject="upstream", cause="starting", remedy="wait"}', values: _ 1x9}
      - {series: 'walrelay_problem{instance="a", kind="spool_full", level="warning", subject="upstream", cause="c", remedy="r"}', values: 1 1 stale}
      - {series: 'walrelay_problem{instance="quiet", kind="feed_down", level="warning", subject="feed f1", cause="c", remedy="r"}', values: 1x90}
      - {series: 'walrelay_upstream_connected{instance="quiet"}', values: 0x90}
    alert_rule_test:
      - alertname: WalrelayUpstreamDown
        eval_time: 1m
      - alertname: WalrelayUpstreamDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: upstream_down, subject: upstream}
            exp_annotations: {summary: "a: starting", description: wait}
      - alertname: WalrelaySpoolFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: spool_full, subject: upstream}
            exp_annotations: {summary: "a: c", description: r}
      - alertname: WalrelayFeedDown
        eval_time: 10m

  - interval: 1m
    input_series:
      - {series: 'walrelay_spool_needed_bytes{instance="a"}', values: 0+10x90}
      - {series: 'walrelay_spool_size_bytes{instance="a"}', values: 0+10x90}
      - {series: 'walrelay_spool_room_bytes{instance="a"}', values: 1000-10x90}
      - {series: 'walrelay_spool_needed_bytes{instance="quiet"}', values: 10x90}
      - {series: 'walrelay_spool_size_bytes{instance="quiet"}', values: 700+10x90}
      - {series: 'walrelay_spool_room_bytes{instance="quiet"}', values: 300-10x90}
    alert_rule_test:
      - alertname: WalrelaySpoolWillFill
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "Consumers hold 300B on a, and will soon fill its spool"
              description: "Let the slot that is furthest behind catch up, drop it, or raise spool.max_size."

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
            exp_annotations:
              summary: "The volume of a has 700B left, and will be full before the spool is"
              description: "Free or grow the volume, or lower spool.max_size."
