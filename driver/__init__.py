"""The user's side: submitting and following applications, and running functions on executors."""
