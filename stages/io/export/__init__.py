"""Write a result as a Parquet or CSV table, under the user's ids."""
