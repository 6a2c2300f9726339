"""Training, evaluation and rule extraction for a study, shared by the pipeline and the API."""
