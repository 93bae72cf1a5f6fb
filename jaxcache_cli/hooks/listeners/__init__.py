"""What is done with a request once it is over. `order` lists them."""
