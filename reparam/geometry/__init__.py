"""What makes a posterior hard to sample, from draws and their scores, and what would mend it."""
