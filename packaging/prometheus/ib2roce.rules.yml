# Alerts for ib2roce. They expect a scrape job whose name starts with "ib2roce", scraped at least
# every 30 s. Give the two targets of a failover pair the same label "pair".
groups:
  - name: ib2roce
    rules:
      - alert: Ib2roceDown
        expr: up{job=~"ib2roce.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See `systemctl status ib2roce`."

      - alert: Ib2roceUnhealthy
        expr: ib2roce_ailments{ailment!="not_joined"} > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.ailment }}. See `ib2roce ctl health`."

      # Bridges without the label "pair" count as one set.
      - alert: Ib2roceNoBridgeActive
        expr: max by (job, pair) (ib2roce_active) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Every bridge that answers is on standby, so nothing crosses. Check keepalived."

      # The first half needs the label "pair". The second needs --peer, and a two-way group.
      - alert: Ib2roceTwoBridgesActive
        expr: >
          sum by (job, pair) (ib2roce_active{pair!=""}) > 1
          or sum by (job, pair) (irate(ib2roce_active_peer_packets_total[1m])) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Two bridges forward the same groups, so receivers hear everything twice."

      - alert: Ib2roceRingOverflow
        expr: increase(ib2roce_out_of_buffer_packets_total[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} lost packets to a full ring."

      - alert: Ib2rocePacketsDropped
        expr: increase(ib2roce_dropped_packets_total{intended="false"}[2m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops packets from {{ $labels.side }}: {{ $labels.reason }}."

      - alert: Ib2roceStreamGaps
        expr: >
          increase(ib2roce_pgm_skipped_packets_total[2m])
          - increase(ib2roce_pgm_reordered_packets_total[2m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "PGM from {{ $labels.side }} reaches {{ $labels.instance }} with packets missing."

      # The numbers were missing on arrival: lost upstream, in a full ring or while not joined.
      - alert: Ib2roceFeedGaps
        expr: >
          increase(ib2roce_feed_skipped_numbers_total[2m])
          - increase(ib2roce_feed_reordered_numbers_total[2m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Feed {{ $labels.feed }} misses data from {{ $labels.side }}. `ib2roce report --feed {{ $labels.feed }}` on {{ $labels.instance }} says why."

      - alert: Ib2roceFeedDropped
        expr: increase(ib2roce_feed_lost_packets_total[2m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops packets of feed {{ $labels.feed }}. See `ib2roce ctl drops {{ $labels.feed }}`."

      # A scrape sees one instant, so this fires only if every scrape for 30 s sees a backlog.
      - alert: Ib2roceBacklogOld
        expr: ib2roce_backlog_age_seconds > 0.001 unless ib2roce_paced == 1
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "Lane {{ $labels.lane }} of {{ $labels.instance }} delivers {{ $value | humanizeDuration }} late."

      # It fires until `ib2roce ctl zap`, which resets the worst stall and the peak rate.
      - alert: Ib2roceHeadroomLow
        expr: ib2roce_headroom_ratio < 1
        labels: {severity: warning}
        annotations:
          summary: "The worst stall of {{ $labels.instance }} would lose packets at its peak rate."

      - alert: Ib2roceGroupsNotJoined
        expr: ib2roce_groups - on (job, instance) group_right () ib2roce_joined_groups > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not joined {{ $value }} of its groups on {{ $labels.side }}."

      # Mute these two outside a feed's hours.
      - alert: Ib2roceGroupSilent
        expr: >
          sum without (side, device, port) (increase(ib2roce_group_received_packets_total[2m])) == 0
          and min without (side, device, port) (ib2roce_group_joined) == 1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} is joined but silent. Check its sender, port and MGID format."

      - alert: Ib2roceOmittedGroupSilent
        expr: ib2roce_omitted_group_silence_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "A group beyond --metrics-groups is joined but silent. `ib2roce top` sorts by quietest."
