"""Each protocol turns a request's body into a ``Generation``, and its replies into JSON."""
