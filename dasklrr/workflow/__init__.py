"""The order of the stages of a job, shared by the estimators and the command line."""
