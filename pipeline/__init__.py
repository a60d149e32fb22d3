"""Run language models as fixed-shape graphs on Intel NPUs and CPUs."""
