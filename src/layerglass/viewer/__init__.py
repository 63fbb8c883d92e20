"""The viewer's server. The page that it serves is built from `web/` into `static/`."""
