"""The audit command: near-duplicates, likely wrong labels and outliers, from pretrained embeddings."""
