"""The CPU's native kernels: C++ that is compiled for this machine at first use. See docs/kernels.md."""
