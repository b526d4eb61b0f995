"""Machine operations for kernels, each a plain Python twin followed by the instructions that replace it."""
