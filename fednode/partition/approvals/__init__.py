"""Where each refusal stands, and who may still approve or deny it."""
