"""Numbers in a kernel: operators, casts, maths functions, and the inference of their widths."""
