"""Asking every replica, and believing only what a quorum says."""
