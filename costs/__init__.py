"""What a step costs: the engine learns it, and the router and the planner ask it."""
