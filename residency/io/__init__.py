"""Sources and sinks: arrays in memory, in other libraries and in files, moved in boxes."""
