"""Each command as a plan, which has checked its input and can be costed or carried out."""
