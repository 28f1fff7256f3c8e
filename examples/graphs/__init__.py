"""The parts of `links.py`: files, samples of pairs, and the network."""
