"""Which nodes are at fault, and are they a cause?"""
