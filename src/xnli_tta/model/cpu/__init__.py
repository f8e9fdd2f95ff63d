"""int8 quantization and threading on a CPU."""
