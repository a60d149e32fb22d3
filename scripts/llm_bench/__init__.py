"""The parts of bench_llm.py. Imports nothing, because each engine's start-up is timed."""
