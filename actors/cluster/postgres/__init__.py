"""A cluster's store in Postgres."""
