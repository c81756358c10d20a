"""Grounding: compiling a world's definition into the tables that the kernel reads.

The term comes from classical planning. To *ground* a task is to replace each tool and fact that has parameters with
all its instances over the task's things. Start at `grounded.ground`.
"""
