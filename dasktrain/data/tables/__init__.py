"""Reading CSV and Parquet files into a `Table` of text cells, and parsing its columns."""
