"""Show a job to people: the job tracker's page, a Result's preview in a notebook, and the progress bar."""
