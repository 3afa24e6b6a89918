"""Raw material to shards."""
