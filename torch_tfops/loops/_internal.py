"""What the rest of the package may use of this family, beside its public functions."""

from torch_tfops.loops._compiler.call import NAME

LOOP_NAME = NAME
