"""The generation loop: admit, schedule, run, sample, commit."""
