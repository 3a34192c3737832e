"""Full access: the cheapest evasion and its proof, one module per lowered form."""
