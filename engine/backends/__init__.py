"""Ways to run the model definition: `torch` is the reference, `cpu` the tuned int8 one."""
