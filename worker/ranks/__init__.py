"""How ranks become one worker: finding each other, what each has, and who holds which layers."""
