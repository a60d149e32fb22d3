"""The generation loop: schedule, run, sample, commit."""
