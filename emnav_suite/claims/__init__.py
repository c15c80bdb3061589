"""The claims of both papers, and the rule that judges them."""
