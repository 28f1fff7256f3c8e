"""Nonlinear least squares, by Levenberg–Marquardt on sparse normal equations."""
