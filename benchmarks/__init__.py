"""Long measurements. Each module prints the table that docs/ quotes: python -m benchmarks.NAME"""
