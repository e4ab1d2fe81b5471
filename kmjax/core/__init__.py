"""The kernel base class, its operators, and the values that kernels hold and take."""
