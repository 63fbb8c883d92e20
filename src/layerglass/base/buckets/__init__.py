"""Reading from S3 and OBS, with no mount."""
