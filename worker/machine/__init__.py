"""What a worker finds on its machine, and takes of it: cores, memory, devices and addresses."""
