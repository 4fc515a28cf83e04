# promtool test rules ib2roce.rules.test.yml
#
# Each test lists every alert that fires, beside series that must raise none.
rule_files: [ib2roce.rules.yml]
evaluation_interval: 15s
tests:
  - name: a bridge that is down or ill
    interval: 15s
    input_series:
      - {series: 'up{job="ib2roce",instance="down"}', values: 0x20}
      - {series: 'up{job="ib2roce",instance="restarted"}', values: 1x18 0 0}
      - {series: 'up{job="node",instance="other"}', values: 0x20}
      - {series: 'ib2roce_ailments{instance="a",ailment="port_down"}', values: 1x20}
      - {series: 'ib2roce_ailments{instance="a",ailment="worker_hung"}', values: 0x20}
      - {series: 'ib2roce_ailments{instance="a",ailment="not_joined"}', values: 1x20}
      - {series: 'ib2roce_groups{instance="a"}', values: 4x20}
      - {series: 'ib2roce_joined_groups{instance="a",side="ib"}', values: 3x20}
      - {series: 'ib2roce_joined_groups{instance="a",side="roce"}', values: 4x20}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Ib2roceDown",instance="down"}', value: 1}
          - {labels: '{alertname="Ib2roceUnhealthy",instance="a",ailment="port_down"}', value: 1}
          - {labels: '{alertname="Ib2roceGroupsNotJoined",instance="a",side="ib"}', value: 1}

  - name: pairs
    interval: 15s
    input_series:
      - {series: 'ib2roce_active{instance="a",pair="failed over"}', values: 1x10 0x10}
      - {series: 'ib2roce_active{instance="b",pair="failed over"}', values: 0x9 1x11}
      - {series: 'ib2roce_active_peer_packets_total{instance="b",pair="failed over"}', values: 0x18 7 7}
      - {series: 'ib2roce_active{instance="c",pair="neither"}', values: 0x20}
      - {series: 'ib2roce_active{instance="d",pair="neither"}', values: 0x20}
      - {series: 'ib2roce_active{instance="e",pair="both"}', values: 1x20}
      - {series: 'ib2roce_active{instance="f",pair="both"}', values: 1x20}
      - {series: 'ib2roce_active_peer_packets_total{instance="g",pair="heard"}', values: 0+9x20}
      - {series: 'ib2roce_active{instance="unrelated"}', values: 1x20}
      - {series: 'ib2roce_active{instance="unrelated too"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Ib2roceNoBridgeActive",pair="neither"}', value: 1}
          - {labels: '{alertname="Ib2roceTwoBridgesActive",pair="both"}', value: 1}
          - {labels: '{alertname="Ib2roceTwoBridgesActive",pair="heard"}', value: 1}

  - name: loss
    interval: 15s
    input_series:
      - {series: 'ib2roce_out_of_buffer_packets_total{side="ib"}', values: 0x18 1 1}
      - {series: 'ib2roce_out_of_buffer_packets_total{side="roce"}', values: 0 500x19}
      - {series: 'ib2roce_dropped_packets_total{reason="too_big",intended="false"}', values: 0+1x20}
      - {series: 'ib2roce_dropped_packets_total{reason="own_echo",intended="true"}', values: 0+9x20}
      - {series: 'ib2roce_pgm_skipped_packets_total{side="ib"}', values: 0+2x20}
      - {series: 'ib2roce_pgm_reordered_packets_total{side="ib"}', values: 0x20}
      - {series: 'ib2roce_pgm_skipped_packets_total{side="roce"}', values: 0+2x20}
      - {series: 'ib2roce_pgm_reordered_packets_total{side="roce"}', values: 0+2x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Ib2roceRingOverflow",side="ib"}', value: 1}
          - {labels: '{alertname="Ib2rocePacketsDropped",reason="too_big",intended="false"}', value: 1}
          - {labels: '{alertname="Ib2roceStreamGaps",side="ib"}', value: 1}

  - name: feeds
    interval: 15s
    input_series:
      - {series: 'ib2roce_feed_skipped_numbers_total{feed="lossy"}', values: 0x18 3900 3900}
      - {series: 'ib2roce_feed_reordered_numbers_total{feed="lossy"}', values: 0x20}
      - {series: 'ib2roce_feed_skipped_numbers_total{feed="reordered"}', values: 0+2x20}
      - {series: 'ib2roce_feed_reordered_numbers_total{feed="reordered"}', values: 0+2x20}
      - {series: 'ib2roce_feed_lost_packets_total{feed="shed"}', values: 0+1x20}
      - {series: 'ib2roce_feed_lost_packets_total{feed="whole"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Ib2roceFeedGaps",feed="lossy"}', value: 1}
          - {labels: '{alertname="Ib2roceFeedDropped",feed="shed"}', value: 1}

  - name: backlog and headroom
    interval: 15s
    input_series:
      - {series: 'ib2roce_backlog_age_seconds{instance="a",lane="0"}', values: 0.02x20}
      - {series: 'ib2roce_backlog_age_seconds{instance="a",lane="1"}', values: 0x19 0.02}
      - {series: 'ib2roce_backlog_age_seconds{instance="a",lane="2"}', values: 0.02x20}
      - {series: 'ib2roce_paced{instance="a",lane="0"}', values: 0x20}
      - {series: 'ib2roce_paced{instance="a",lane="2"}', values: 1x20}
      - {series: 'ib2roce_headroom_ratio{lane="0"}', values: 1.2x20}
      - {series: 'ib2roce_headroom_ratio{lane="1"}', values: 3x19 0.9}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Ib2roceBacklogOld",instance="a",lane="0"}', value: 1}
          - {labels: '{alertname="Ib2roceHeadroomLow",lane="1"}', value: 1}
    alert_rule_test:
      - alertname: Ib2roceBacklogOld
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, lane: "0"}
            exp_annotations: {summary: Lane 0 of a delivers 20ms late.}

  - name: silence
    interval: 15s
    input_series:
      - {series: 'ib2roce_group_received_packets_total{group="silent",side="ib"}', values: 7x20}
      - {series: 'ib2roce_group_joined{group="silent",side="ib"}', values: 1x20}
      - {series: 'ib2roce_group_received_packets_total{group="one way",side="ib"}', values: 0+1x20}
      - {series: 'ib2roce_group_received_packets_total{group="one way",side="roce"}', values: 0x20}
      - {series: 'ib2roce_group_joined{group="one way",side="roce"}', values: 1x20}
      - {series: 'ib2roce_group_received_packets_total{group="refused",side="ib"}', values: 0x20}
      - {series: 'ib2roce_group_joined{group="refused",side="ib"}', values: 0x20}
      - {series: 'ib2roce_group_joined{group="refused",side="roce"}', values: 1x20}
      - {series: 'ib2roce_omitted_group_silence_seconds{instance="a"}', values: 10+15x20}
      - {series: 'ib2roce_omitted_group_silence_seconds{instance="b"}', values: 10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Ib2roceGroupSilent",group="silent"}', value: 1}
          - {labels: '{alertname="Ib2roceOmittedGroupSilent",instance="a"}', value: 1}
