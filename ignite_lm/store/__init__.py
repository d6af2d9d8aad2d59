"""What a run keeps on disk. Nothing here is ever half-written or unpickled."""
