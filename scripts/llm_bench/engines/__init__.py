"""One module an engine, each with a class ``Engine`` that is built in the engine's own process.

``generate(request)`` gives the timed steps of a reply. ``reply(request)`` does the same with no
preparation, for timing a start.
"""
