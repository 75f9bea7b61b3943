"""Emit, compile and load LLVM IR. This is the only importer of llvmlite."""
