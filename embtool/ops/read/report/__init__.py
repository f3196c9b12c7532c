"""`report`, with its figures and markup."""
