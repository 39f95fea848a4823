# The generator, with its grids drawn by DDIM.
model: generator
