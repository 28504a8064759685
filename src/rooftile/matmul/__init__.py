"""Matrix products. Only this layer calls a library's GEMM, so that any op can take another recipe."""
