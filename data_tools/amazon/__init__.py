"""Amazon product reviews, in the editions of 2014 and 2018."""
