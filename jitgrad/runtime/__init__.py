"""What running code has in common on every device: programs of steps, buffers, and the pool behind them."""
