"""What `ls --long` and `ls --by function` add: the function behind each entry, and its signature."""
