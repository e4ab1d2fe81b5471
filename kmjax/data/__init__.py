"""Points as users hold them, and as kernels and the functions of users see them."""
