"""The names that every observer gives to ops, whatever its framework calls them."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FLAT = names("sign sgn round floor ceil trunc fix floor_divide floordiv normal bernoulli poisson")

RANDOM = names(
    """rand randn rand_like randn_like normal uniform trunc_normal kaiming_uniform kaiming_normal xavier_uniform
    xavier_normal orthogonal"""
)
# These leave nothing of the old value when they write in place.
OVERWRITES = RANDOM | names("copy fill zero constant set")
RESCALES = names("mul div add sub to float double half cuda cpu clone contiguous t T detach data requires_grad type")

SUMS = names("add sub")
PRODUCTS = names("mul div")
ARITHMETIC = SUMS | PRODUCTS | names("pow fill setitem")
LINEAR = names("sum mean neg stack cat squeeze unsqueeze view reshape flatten to float double half clone")
UPDATES = SUMS | names("addcdiv addcmul")
COMPARISONS = names(
    "sub equal eq ne allclose isclose dist mse_loss l1_loss smooth_l1_loss cosine_similarity pairwise_distance"
)
DISTANCES = names("pow square abs norm linalg_norm linalg_vector_norm mse_loss l1_loss smooth_l1_loss dist")
BLENDS = names("add lerp copy")
# Their first argument is data, and the others are weights.
LAYERS = names(
    """linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d matmul mm bmm mv addmm einsum
    embedding lstm gru rnn_tanh rnn_relu lstm_cell gru_cell batch_norm layer_norm multi_head_attention_forward"""
)
RECURRENT = names("lstm gru rnn_tanh rnn_relu")
# An infinity that one of these makes is meant.
MASKS = names("masked_fill full full_like fill tensor where triu tril setitem")
