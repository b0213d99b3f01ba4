"""The dashboard, the metrics and the JSON API. Nothing here reads a job's payload."""
