"""What every other folder uses: errors, byte sizes, the types of keys, input files, durable writes and progress."""
