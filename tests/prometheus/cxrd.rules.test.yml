# For `promtool test rules`. Each alert fires for one instance, and stays silent for the others.
rule_files: [../../prometheus/cxrd.rules.yml]
evaluation_interval: 30m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="cxrd", instance="bad"}', values: 0x90}
      - {series: 'up{job="cxrd", instance="restarted"}', values: 1x88 0 0}
      - {series: 'cxrd_faults{instance="bad"}', values: 1x90}
      - {series: 'cxrd_faults{instance="brief"}', values: 0x84 1x5}
      - {series: 'cxrd_queue_age_seconds{instance="bad"}', values: 0+60x90}
      - {series: 'cxrd_queue_films{instance="bad", queue="live"}', values: 3x90}
      - {series: 'cxrd_queue_age_seconds{instance="backfill"}', values: 900x90}
      - {series: 'cxrd_queue_films{instance="backfill", queue="live"}', values: 0x90}
      - {series: 'cxrd_queue_films{instance="backfill", queue="backlog"}', values: 200x90}
      - {series: 'cxrd_turnaround_seconds_bucket{instance="bad", queue="live", le="60.0"}', values: 0+8x90}
      - {series: 'cxrd_turnaround_seconds_bucket{instance="bad", queue="live", le="120.0"}', values: 0+10x90}
      - {series: 'cxrd_turnaround_seconds_bucket{instance="bad", queue="live", le="+Inf"}', values: 0+10x90}
      - {series: 'cxrd_turnaround_seconds_bucket{instance="good", queue="live", le="60.0"}', values: 0+19x90}
      - {series: 'cxrd_turnaround_seconds_bucket{instance="good", queue="live", le="120.0"}', values: 0+20x90}
      - {series: 'cxrd_turnaround_seconds_bucket{instance="good", queue="live", le="+Inf"}', values: 0+20x90}
      - {series: 'cxrd_outbox_age_seconds{destination="pacs"}', values: 0+60x90}
      - {series: 'cxrd_outbox_age_seconds{destination="ris"}', values: 30x90}
      - {series: 'cxrd_outbox_parked_reports{destination="pacs"}', values: 0x90}
      - {series: 'cxrd_outbox_parked_reports{destination="ris"}', values: 2x90}
      - {series: 'cxrd_events_total{instance="bad", event="failed"}', values: 0x60 1x29}
      - {series: 'cxrd_events_total{instance="earlier", event="failed"}', values: 0 4x89}
      - {series: 'cxrd_events_total{instance="earlier", event="scored"}', values: 0+1x90}
      - {series: 'cxrd_disk_free_bytes{instance="bad"}', values: 4000000000x90}
      - {series: 'cxrd_disk_free_bytes{instance="good"}', values: 6000000000x90}
      - {series: 'cxrd_held_dictations{instance="bad", reason="identifier_conflict"}', values: 1x90}
      - {series: 'cxrd_held_dictations{instance="good", reason="identifier_conflict"}', values: 0x90}
      - {series: 'cxrd_held_dictations{instance="good", reason="no_study"}', values: 40x90}
    promql_expr_test:
      - expr: sum without (alertstate, severity, job, queue) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="CxrdDown", instance="bad"}', value: 1}
          - {labels: '{alertname="CxrdComponentFailing", instance="bad"}', value: 1}
          - {labels: '{alertname="CxrdQueueStalled", instance="bad"}', value: 1}
          - {labels: '{alertname="CxrdTurnaroundSlow", instance="bad"}', value: 1}
          - {labels: '{alertname="CxrdDeliveryStalled", destination="pacs"}', value: 1}
          - {labels: '{alertname="CxrdReportsParked", destination="ris"}', value: 1}
          - {labels: '{alertname="CxrdFilmsFailed", instance="bad", event="failed"}', value: 1}
          - {labels: '{alertname="CxrdDiskLow", instance="bad"}', value: 1}
          - {labels: '{alertname="CxrdDictationsHeld", instance="bad"}', value: 1}

  # A week has 336 samples. The job is absent, as after a mistake in prometheus.yml.
  - interval: 30m
    input_series:
      - {series: 'cxrd_sender_last_arrival_timestamp_seconds{sender="SILENT"}', values: 0+1800x336 604800x20}
      - {series: 'cxrd_sender_last_arrival_timestamp_seconds{sender="BUSY"}', values: 0+1800x356}
      - {series: 'cxrd_sender_last_arrival_timestamp_seconds{sender="CLOSED"}', values: 0x356}
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="DRIFTED", outcome="both_negative"}
        values: 900x100 1040x255
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="DRIFTED", outcome="model_only"}
        values: 100x100 160x255
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="STABLE", outcome="both_negative"}
        values: 900x100 1070x255
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="STABLE", outcome="model_only"}
        values: 100x100 130x255
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="STABLE", outcome="uncertain"}
        values: 0x100 500x255
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="SMALL", outcome="both_negative"}
        values: 900x100 905x255
      - series: cxrd_agreement_studies{finding="Pneumonia", sender="SMALL", outcome="report_only"}
        values: 100x100 105x255
    alert_rule_test:
      - alertname: CxrdDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: cxrd}
            exp_annotations: {summary: cxrd does not answer. Run `systemctl status cxrd`.}
      - alertname: CxrdSenderSilent
        eval_time: 7d5h
      - alertname: CxrdSenderSilent
        eval_time: 7d7h
        exp_alerts:
          - exp_labels: {severity: warning, sender: SILENT}
            exp_annotations: {summary: "SILENT has sent nothing for 6 hours, in which it was busy last week."}
      - alertname: CxrdAgreementFalling
        eval_time: 7d7h
        exp_alerts:
          - exp_labels: {severity: warning, finding: Pneumonia, sender: DRIFTED}
            exp_annotations:
              summary: >-
                For Pneumonia in films from DRIFTED, the last week's agreement with final reports is 15 points lower
                than before.
