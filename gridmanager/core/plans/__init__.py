"""What each step of manage mode does to a job, as ordered changes that can be cut off between any two."""
