"""Running a schedule: Dask tasks for stages, the conveyor on the GPU, and threads on the host."""
