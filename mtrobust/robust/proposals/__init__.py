"""For each kind of cost: the course that a search takes, and the law that samples are drawn from at its peak."""
