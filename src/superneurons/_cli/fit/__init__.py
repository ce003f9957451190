"""`superneurons fit` runs a script's first steps, each time in a new process, to find its budget."""
