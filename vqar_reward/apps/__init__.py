"""What is built on scorers: dataset jobs, rating pages, the server, the audit and the benchmark."""
