"""Graph-level algebra. Every rule keeps its node's dtype and shape, wrap-around, and IEEE results to the bit.

The one exception is `pow` with a constant exponent, which keeps special values and the 4 ulp of a maths function.
"""

from jitgrad.rewrite.simplify.constants import constant_rules
from jitgrad.rewrite.simplify.identities import identity_rules
from jitgrad.rewrite.simplify.intervals import interval_rules
from jitgrad.rewrite.simplify.movement import movement_rules
from jitgrad.rewrite.simplify.strength import strength_rules

# Movement comes first because it bares the constants that the later tables look for, and strength reduction comes
# last because it would hide a remainder that bounds can drop.
simplify = movement_rules + constant_rules + interval_rules + identity_rules + strength_rules
"""The matcher of the compiler's own algebra: movements, constants, bounds, identities and cheaper operations."""

__all__ = ["simplify"]
