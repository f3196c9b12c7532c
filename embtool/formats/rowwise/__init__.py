"""What the formats with one record for each row share: word2vec, GloVe, CSV and Parquet."""
