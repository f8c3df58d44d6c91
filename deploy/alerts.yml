# Example Prometheus alerts for peers that are scraped under the job name `fednode`.
# Give each target the label `owner`, with its prefix.
# The thresholds suit the default anchor_every of 10 seconds. See docs/how-to/operate/monitoring.md.
groups:
  - name: fednode
    rules:
      - alert: FednodeDown
        # A standby serves no metrics, so this asks whether any peer of a partition answers.
        expr: max by (owner) (up{job="fednode"}) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No peer of {{ $labels.owner }} answers, so its agents cannot commit."

      - alert: FednodeUnhealthy
        expr: fednode_healthy == 0 unless fednode_frozen == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} takes no commit. `fednode health` says why."

      - alert: FednodeFrozen
        expr: fednode_frozen == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} is frozen. `fednode status` says why."

      - alert: FednodeFork
        expr: fednode_forked == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.partition }} has signed two histories."

      - alert: FednodeStoreUnreadable
        expr: fednode_store_readable == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot read its store."

      - alert: FednodeCallsFailing
        expr: sum without (method) (rate(fednode_calls_total{code=~"storage-failure|database-away|damaged|error"}[5m])) > 0
        labels: {severity: page}
        annotations:
          summary: "Calls to {{ $labels.instance }} fail with {{ $labels.code }}."

      - alert: FednodeNotAnchoring
        expr: fednode_anchor_lag_seconds > 120
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has entries that no anchor covers."

      - alert: FednodeWitnessLag
        expr: fednode_witness_lag_seconds > 300
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has entries that no quorum of witnesses covers."

      - alert: FednodePeerInTrouble
        expr: fednode_peer_state{state=~"unreachable|unreconciled"} == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.partition }} is {{ $labels.state }}."

      - alert: FednodeReplicaOut
        # With four, one more stops every commit.
        expr: max by (owner, replica, state) (fednode_replica_state{state!="ok"}) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.replica }} of {{ $labels.owner }} has the state {{ $labels.state }}."

      - alert: FednodeSlowCommits
        expr: histogram_quantile(0.99, rate(fednode_commit_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "One commit in 100 at {{ $labels.instance }} takes over a second."

      - alert: FednodeOverloaded
        expr: sum without (method) (rate(fednode_calls_total{code="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} keeps turning calls away."

      - alert: FednodeManyRefusals
        expr: rate(fednode_refusals_total[10m]) / rate(fednode_commits_total[10m]) > 0.2
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Over a fifth of what {{ $labels.instance }} stores is refusals."

      - alert: FednodeOverdueSteps
        expr: fednode_overdue_steps > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} queued steps at {{ $labels.instance }} have no worker."

      - alert: FednodePeerNotAnchoring
        expr: fednode_peer_unanchored_seconds > 300
        labels: {severity: ticket}
        annotations:
          summary: "A peer of {{ $labels.instance }} keeps working, and has stopped anchoring."

      - alert: FednodeCertificateExpiring
        expr: fednode_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "The TLS certificate of {{ $labels.partition }} has under 30 days left."

      - alert: FednodeCommitsNotDurable
        expr: fednode_store_durability_warning == 1
        labels: {severity: ticket}
        annotations:
          summary: "The database of {{ $labels.instance }} could lose acknowledged commits."

      - alert: FednodeSinkFailing
        expr: fednode_sink_failing == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} keeps failing at {{ $labels.sink }}."
