"""Measurements with no plain model. Each public function takes a job, and returns its figures."""
