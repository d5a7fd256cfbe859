"""Reading: from files, frames and arrays to batches, and from batches to ratings in memory."""
