"""The graph page's side of the server: each source becomes a `Document`, whose trees are laid out as scenes."""
