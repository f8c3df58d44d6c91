"""RFC 6962 trees, and C2SP signed notes, checkpoints and cosignatures. Pure."""
