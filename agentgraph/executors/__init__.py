"""Where the sync code of a run executes, and where its events go."""
