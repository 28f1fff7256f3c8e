"""Read a hierarchy, embed it in the Poincaré ball, score the embedding and draw it."""
