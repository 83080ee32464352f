"""Many teams on one service: whose a request is, what its key may use and how much, and the record of its use."""
