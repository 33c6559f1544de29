"""Running on a Dask cluster, and on Dask arrays.

Each slab of each phase is an ordinary run on one worker, of a subgraph of the trace. So the
conveyor, the memory limit and the counting are the same as on one machine.
"""
