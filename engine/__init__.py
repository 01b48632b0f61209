"""The step loop that both pools run: plan, run, commit."""
