"""Input readers and output writers, for local files, object storage and HTTP."""
