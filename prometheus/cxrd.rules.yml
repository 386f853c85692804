# Add this file to `rule_files` in prometheus.yml, and name the scrape job "cxrd". Adjust the limits to your site.
groups:
  - name: cxrd
    rules:
      - alert: CxrdDown
        expr: up{job="cxrd"} == 0 or absent(up{job="cxrd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: cxrd does not answer. Run `systemctl status cxrd`.

      - alert: CxrdComponentFailing
        expr: cxrd_faults > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A component or a destination is failing. `cxrd status` gives the cause.

      - alert: CxrdQueueStalled
        expr: cxrd_queue_age_seconds > 300 and ignoring (queue) cxrd_queue_films{queue="live"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Films have waited more than 5 minutes for analysis.

      - alert: CxrdTurnaroundSlow
        expr: histogram_quantile(0.9, rate(cxrd_turnaround_seconds_bucket{queue="live"}[30m])) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than one study in ten takes over a minute from arrival to report.

      - alert: CxrdDeliveryStalled
        expr: cxrd_outbox_age_seconds > 900
        labels: {severity: critical}
        annotations:
          summary: A report for {{ $labels.destination }} has waited more than 15 minutes.

      - alert: CxrdReportsParked
        expr: cxrd_outbox_parked_reports > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} has refused reports. Fix it, then run `cxrd retry`."

      - alert: CxrdFilmsFailed
        expr: increase(cxrd_events_total{event="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A film failed in the last hour. See `cxrd status --troubled`.

      - alert: CxrdDiskLow
        expr: cxrd_disk_free_bytes < 5e9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk of state_dir has less than 5 GB free.

      # A dictation without a study is normal: it may precede its film, or describe another examination.
      - alert: CxrdDictationsHeld
        expr: sum without (reason) (cxrd_held_dictations{reason!="no_study"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Dictations cannot be matched or read. See `cxrd status --troubled`.

      # The comparison with last week keeps a room that closes at night or at weekends from firing.
      - alert: CxrdSenderSilent
        expr: >
          time() - cxrd_sender_last_arrival_timestamp_seconds > 6 * 3600
          and changes(cxrd_sender_last_arrival_timestamp_seconds[6h] offset 1w) >= 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sender }} has sent nothing for 6 hours, in which it was busy last week."

      - record: cxrd:agreeing_studies
        expr: sum without (outcome) (cxrd_agreement_studies{outcome=~"both_positive|both_negative"})

      - record: cxrd:compared_studies
        expr: sum without (outcome) (cxrd_agreement_studies{outcome!="uncertain"})

      # With 100 studies on each side, chance alone rarely gives a fall of 15 points.
      - alert: CxrdAgreementFalling
        expr: >
          (cxrd:agreeing_studies - cxrd:agreeing_studies offset 1w)
            / (cxrd:compared_studies - cxrd:compared_studies offset 1w >= 100)
          < cxrd:agreeing_studies offset 1w / (cxrd:compared_studies offset 1w >= 100) - 0.15
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            For {{ $labels.finding }} in films from {{ $labels.sender }}, the last week's agreement with final reports
            is 15 points lower than before.
