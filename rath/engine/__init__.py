"""What runs a workflow: scopes, the one recorded step, the tool loop, middleware and pauses."""
