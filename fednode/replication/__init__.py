"""A partition on 3f+1 replicas, of which f may be down or lying. See docs/design/replication.md."""
