"""Streams that carry one commit after another, since a call costs more than a commit."""
