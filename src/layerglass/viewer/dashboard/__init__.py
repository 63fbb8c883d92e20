"""What the dashboard shows, worked out with no knowledge of HTTP."""
