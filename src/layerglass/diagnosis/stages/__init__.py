"""The four stages of one comparison: `run`, `locate`, `explain` and `report`, and the parts that they use."""
