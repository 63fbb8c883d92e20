"""What a report's "status" overlay says of a step. Saved reports hold these words, so they never change."""

CULPRIT, VERIFIED, IGNORED, NOT_COMPARED = "culprit", "vouched", "ignored", "not compared"
