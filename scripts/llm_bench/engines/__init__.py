"""One module an engine, each with a class ``Engine`` that is built in the engine's own process.

``generate(request)`` gives a timed reply. A module imports only what its engine needs, because
start-up is timed.
"""
