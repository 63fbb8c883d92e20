"""Models that are spread over ranks. Each rank records its own steps, and all of them get one merged trace."""
