"""The options of a run, its recipe, and the plan that resolves them."""
