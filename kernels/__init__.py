"""Tuned kernels: C++ for CPUs in cpu/, behind native.py, and Triton for GPUs in gpu.py."""
