"""What ckptconv knows, as data: dtypes, formats, targets, findings and limits."""
