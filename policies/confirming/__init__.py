"""Testing a frozen policy on episodes that played no part in training or choosing it."""
