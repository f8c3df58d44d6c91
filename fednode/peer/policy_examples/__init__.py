"""Example steps with their expected verdicts, which test a policy with no peer."""
