"""Whatever a model can be checked against, apart from Ascend."""
