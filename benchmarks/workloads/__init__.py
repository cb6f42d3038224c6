"""Each public function takes a job, builds a model on the CPU, and says what a step of it is.

A job has its `run`, the torch `device`, the `depth` of its model, a `folder` that the runs share,
and whether it is a `check`, is `simulated`, or else is `timed`. Simulated models are narrow too.
"""
