"""Makes whole what one model computes in pieces: a few tokens or samples at a time, or in shards."""
