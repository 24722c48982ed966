"""What every acceleration type shares: when to act, the average, and the loss trial."""
