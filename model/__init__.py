"""The detectors: streams, fusion stages, heads, assignment and losses."""
