"""What every other folder may use: reports, the terminal, files, devices and limits."""
