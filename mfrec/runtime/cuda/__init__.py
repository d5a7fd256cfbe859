"""What training and scoring on a GPU share: finding the card, and arrays on it."""
