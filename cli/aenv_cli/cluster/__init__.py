"""A local cluster: the four services as processes under one supervisor."""
