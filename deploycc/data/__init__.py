"""What goes into a detector and what comes out, as its source model and the runtime both see them."""
