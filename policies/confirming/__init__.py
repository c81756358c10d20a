"""The test of a frozen policy on episodes that played no part in choosing it."""
