"""The CPU's kernels.

Each module has a public function that takes Regions, chooses a schedule and returns a Launch, and below it the kernel
that the launch runs, which takes Views and is traced.
"""
