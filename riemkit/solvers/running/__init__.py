"""Run the loop for `minimize`: from Python at first, and compiled once the work justifies it."""
