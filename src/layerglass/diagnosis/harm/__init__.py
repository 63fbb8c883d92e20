"""What each step's rounding does to the outputs, and why."""
