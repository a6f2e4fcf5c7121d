"""E2B's REST API, translated to calls to the scheduler."""
