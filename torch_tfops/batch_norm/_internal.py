"""What the rest of the package may use of this family, beside its public functions."""

from torch_tfops.batch_norm._channels import per_channel, total
from torch_tfops.batch_norm._checks import as_parameter, vectors
from torch_tfops.batch_norm._ops import LAYER_INFERENCE, LAYER_TRAINING, attempt_inference
from torch_tfops.batch_norm._primitives import Total, ready_to_broadcast
from torch_tfops.batch_norm._running_primitives import attempt_training_in_place
from torch_tfops.batch_norm._synchronized import has_other_ranks, moments_of_all_ranks
