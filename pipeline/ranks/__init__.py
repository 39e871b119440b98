"""The processes that run one stage together, and what they say to each other."""
