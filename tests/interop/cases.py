"""Every function of the tables, as users write it.

`x` and `y` are fields of shape (edges, 6). `W` and `V` are parameters of the same dtype.
"""


def _listed(text):
    return [each for line in text.strip().splitlines() for each in line.split(" ; ")]


def _calls(form, names):
    return [form.format(name) for name in names.split()]


# Each element of these must be right to a few units in its last place.
TORCH_BY_ELEMENT = [
    *_calls(
        "torch.{}(x)",
        """abs absolute neg negative positive sign exp exp2 expm1 tanh sigmoid sin cos tan sinh cosh
        erf erfc floor ceil round trunc fix square reciprocal relu conj real imag clone detach isnan
        isinf isfinite logical_not bitwise_not zeros_like ones_like special.expit log log2 log10
        log1p sqrt rsqrt asin acos atan asinh acosh atanh arcsin arccos arctan arcsinh arccosh
        arctanh deg2rad rad2deg nan_to_num""",
    ),
    *_calls(
        "torch.{}(x, y)",
        """add sub subtract mul multiply div divide true_divide floor_divide maximum minimum max min
        fmax fmin hypot copysign atan2 arctan2 remainder fmod pow lt le gt ge eq ne less less_equal
        greater greater_equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or
        bitwise_xor""",
    ),
    *_calls("F.{}(x)", "relu relu6 leaky_relu elu selu celu hardtanh hardshrink softsign"),
    *_listed("""
x.float() ; x.half() ; x.double() ; x.bool() ; x.contiguous() ; x.to(torch.float32) ; x.cpu()
x.nan_to_num().clamp(-99, 99).long() ; x.nan_to_num().clamp(-99, 99).int() ; x.to(y, copy=True)
x.to("cpu", dtype=torch.float32) ; x.float().to(y) ; x.type(torch.float64) ; (x != 0).type_as(y)
x.to(y.device) * x.is_floating_point() ; x * x.is_complex() ; x.real ; x.imag ; x.data
V + x ; V - x ; V * x ; V / x ; V ** x ; 2 ** x ; +x ; -x ; ~x ; V < x ; V // x ; V % x ; 3 / x
x * 1e5 ; x / 1e5 ; x * 3 ; x + 1 ; x - 0.5 ; x * True ; x > 0.5 ; x == 1 ; x & y ; x | y ; x ^ y
x ** 2 ; x ** 3 ; x ** 0.5 ; x ** -1.0 ; x ** -0.5 ; x ** 0 ; x ** 2.5 ; x.pow(y) ; V & x
x % 10 ; x % -7 ; x // 7 ; x // -4 ; x % 0.5 ; x // 0.125 ; 7 % x ; 7 // x ; x.fmod(-3)
torch.div(x, y, rounding_mode="trunc") ; torch.div(x, y, rounding_mode="floor")
x.clamp(-0.5, 0.5) ; x.clamp(-1, 1) ; x.clip(max=y) ; x.clamp(min=y) ; x.clamp(1, -1)
x.clamp_min(0) ; x.clamp_max(0) ; torch.mul(x, other=3) ; torch.exp(input=x)
torch.where(x != 0, x, y) ; x.where(y != 0, 2.0) ; (V != 0).where(y != 0, x != 1)
x.masked_fill(y == 0, 2.0) ; x.masked_fill(y == 1, -inf) ; x.nan_to_num(1.0, neginf=3.0)
torch.full_like(x, 2, device=x.device) ; x.new_zeros(x.size(0), 2) ; x.new_ones(x.shape)
x.new_full((x.shape[0], x.dim()), 1) ; x.new_empty(x.shape).fill_(1) ; torch.empty_like(x).copy_(y)
torch.zeros(x.shape) ; torch.ones((x.size(0), 2), dtype=x.dtype) ; torch.full(x.shape, 7)
torch.empty(x.shape).zero_() ; V.expand(x.shape) ; V.repeat((x.shape[0], 1)) ; V.expand_as(x)
F.prelu(x, V) ; F.threshold(x, 1, 7) ; torch.threshold(x, 0.5, 7.0) ; F.celu(x, -2.0)
F.dropout(x, training=False) ; F.softplus(x) ; F.softplus(x, 2, 5) ; F.logsigmoid(x)
x.amax(1) ; x.amin(-1, True) ; x.argmax(1) ; x.argmin(dim=1, keepdim=True) ; x.any(1) ; x.all(1)
x.max(-1).values ; x.min(dim=1)[1] ; x.max(1, keepdim=True)[0] ; x.norm(inf, 1) ; x.norm(-inf, 1)
x.norm(0, 1) ; torch.cat([x, y], dim=-1) ; torch.concat((x, y.bool()), 1) ; torch.hstack([x, y])
torch.concatenate([x, y], axis=1) ; torch.stack([x, y], -1) ; torch.column_stack([x, y[:, 0]])
x.reshape(-1, 2, 3).permute(0, 2, 1).flatten(1) ; torch.reshape(x, (-1, 3, 2)).transpose(1, 2)
x.unflatten(1, (2, 3)).swapaxes(1, 2) ; x.view(x.size(0), 1, 2, 3).movedim(-1, 1)
x.view(len(x), 1, 2, 3).moveaxis((1, 2), (3, 1)) ; x.view(-1, 2, 3).view_as(y) ; x.reshape_as(y)
x.unsqueeze(1).expand(-1, 2, -1) ; x[:, :1].expand_as(y) ; x[:, :1].broadcast_to(y.shape)
x[:, :1].squeeze(-1) ; x.squeeze(1) ; x[:, None, :1].squeeze((1, 2)) ; x.narrow(1, -2, 2)
x.select(1, -1) ; x.unbind(1)[2] ; x.split(4, 1)[1] ; torch.split(x, [1, 5], dim=-1)[1]
x.chunk(4, -1)[2] ; x.flip(1) ; torch.flip(x, dims=[-1]) ; x.roll(2, 1) ; x.roll((-7,), (1,))
x.repeat(1, 2) ; x.tile((2,)) ; F.pad(x, (1, 2), value=1.0) ; x.repeat_interleave(2, dim=1)
x[:, [4, 0]] ; x[..., torch.tensor([1, -1])] ; x[:, 1::2]
x[:, torch.tensor(2)] ; x.max(axis=1, keepdim=True).values ; x.view(-1, 2, 3).mT
(x > 0).bfloat16() + (y > 0).char() + (y > 1).byte() + (x > 1).short()
F.one_hot(x.argmax(1), 6) ; W[x.argmax(1) - 3] ; F.embedding(x.argmin(1), W, padding_idx=2)
"""),
]

# These add terms that may cancel, so their error is measured against the size of the terms.
TORCH_BY_ROW = [
    *_calls("F.{}(x)", "silu mish gelu hardsigmoid hardswish tanhshrink softshrink glu"),
    *_calls("torch.{}(x, dim=-1, keepdim=True)", "sum prod logsumexp"),
    *_listed("""
torch.add(x, y, alpha=2) ; torch.sub(x, y, alpha=3) ; torch.addcmul(x, y, V, value=2) ; x + 0.1
torch.addcdiv(x, y, V) ; x.lerp(y, 0.25) ; x.lerp(y, 1.0) ; torch.logaddexp(x, y) ; torch.logit(x)
x.logit(0.125) ; x.round(decimals=1) ; F.gelu(x, approximate="tanh") ; x.cumsum(dim=1)
torch.sum(x, axis=1, keepdims=True) ; x.sum(-1, True) ; x.sum(1, dtype=torch.float64)
x.view(-1, 2, 3).sum((1, 2)) ; x[:, :5].prod(1) ; x[:, :0].prod(1) ; x.cumsum(1, dtype=x.dtype)
x.norm(1, -1) ; torch.linalg.vector_norm(x, 1, dim=1) ; torch.linalg.vecdot(x, y)
torch.linalg.norm(x.view(-1, 2, 3), 1, (1, 2)) ; torch.linalg.matrix_norm(x.view(-1, 2, 3), -inf)
torch.cross(x[:, :3], y[:, 3:], dim=1) ; torch.linalg.cross(x[:, ::2], y[:, :3])
torch.cross(x.view(-1, 3, 2), y.view(-1, 3, 2)) ; x.softmax(-1) ; x.softmax(1, torch.float64)
F.softmax(x) ; F.softmax(x, dim=1, dtype=torch.float32) ; F.log_softmax(x, 1) ; F.softmin(x, 1)
F.linear(x, W, V) ; x @ W ; x @ V ; torch.mm(x, W) ; torch.mv(x, V) ; x.matmul(W) ; W @ x[..., None]
torch.addmm(V, x, W) ; torch.addmm(y, x, W, beta=0, alpha=2) ; x * (V + x.new_zeros(6)).dot(V)
torch.bmm(x.view(-1, 2, 3), y.view(-1, 2, 3).mT) ; torch.einsum("ef,fg->eg", x, W)
torch.einsum("...i,...j->...ij", x, y) ; torch.einsum("ei,ij", [x, W])
F.bilinear(x, y, W[None], V[:1]) ; F.batch_norm(x, V.detach(), W[0].detach().abs(), V, V)
torch.gru_cell(x, y[:, :2], W, W[:, :2], V, V)
"""),
]

# Torch itself overflows on the way in these, so in float64 `test_extremes.py` judges their ends.
TORCH_SCALED = _listed("""
x.mean(1) ; x.mean(1, dtype=torch.float64) ; x.var(1) ; x.std(dim=1, keepdim=True) ; x.var(1, False)
x.var(1, correction=2) ; x[:, :1].std(1) ; x.norm(dim=1) ; x.norm(3, 1) ; x.norm(0.5, 1)
x.norm(-2, 1) ; torch.linalg.norm(x, dim=1) ; torch.linalg.matrix_norm(x.view(-1, 2, 3))
F.pairwise_distance(x, y) ; F.normalize(x) ; F.normalize(x, 1) ; torch.cosine_similarity(x, y)
F.cosine_similarity(x, y[:, :1]) ; F.rms_norm(x, [6], V) ; F.layer_norm(x, [6], V, V)
F.group_norm(x, 2, V, V)
""")

NUMPY_BY_ELEMENT = [
    *_calls(
        "np.{}(x)",
        """absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conjugate cos cosh
        deg2rad degrees exp exp2 expm1 fabs floor invert isfinite isinf isnan log log10 log1p log2
        logical_not negative positive rad2deg radians reciprocal rint sign sin sinh sqrt square tan
        tanh trunc real imag copy zeros_like ones_like nan_to_num round around""",
    ),
    *_calls("special.{}(x)", "erf erfc expit"),
    *_calls(
        "np.{}(x, y)",
        """add arctan2 bitwise_and bitwise_or bitwise_xor copysign divide equal floor_divide fmax
        fmin fmod greater greater_equal hypot less less_equal logical_and logical_or logical_xor
        maximum minimum multiply not_equal power remainder subtract""",
    ),
    *_calls("np.{}(x, axis=1)", "max min amax amin argmax argmin any all flip"),
    *_calls("x.{}(1)", "max min argmax argmin any all"),
    *_listed("""
x / 3 ; x * 0.5 ; x * np.float64(2) ; np.float32(2) * x ; x + V ; V - x ; x // 7 ; x % 10 ; 3 // x
x ** 2 ; x ** 2.5 ; -x ; abs(x) ; ~x ; x & y ; x > 0.5 ; V <= x ; x == y ; x * [1, 2, 3, 4, 5, 6]
x.astype(np.float64) ; np.astype(x, bool) ; x.copy() ; x.conj() ; x.real ; x.imag ; x.clip(-1, 1)
np.clip(x, None, 0.5) ; x.clip(min=y) ; np.where(x, y, 0.5) ; np.where(x == y, 1.0, 0) ; x.round()
np.add(x, y, dtype=np.complex128) ; np.full_like(x, 1) ; np.empty_like(x)[:, :0].sum(1)
np.maximum.reduce(x, 1) ; np.concatenate([x, y != 0], 1) ; np.stack([x, y], axis=-1)
np.hstack([x, y]) ; np.column_stack([x, y[:, 0]]) ; np.split(x, 3, 1)[1] ; np.split(x, [1, 4], 1)[2]
np.reshape(x, (len(x), 2, -1)) ; x.reshape(x.shape[0], 2, 3).transpose(0, 2, 1) ; x.sum(axis=())
np.transpose(x.reshape(-1, 2, 3), (0, 2, 1)) ; x.reshape(-1, 2, 3).swapaxes(1, 2) ; x[:, [3, 1]]
np.moveaxis(x.reshape(-1, 1, 2, 3), 1, -1) ; np.expand_dims(x, (1, 3)) ; np.squeeze(x[:, :1], 1)
np.broadcast_to(x[:, :1], y.shape) ; np.roll(x, 2, axis=1) ; np.tile(x, 2) ; x.repeat(2, axis=1)
np.diff(x) ; x * (x.size // len(x)) ; x * np.shape(x)[1] ; x * (x.dtype == np.float32)
"""),
]

NUMPY_BY_ROW = _listed("""
np.sum(x, axis=1) ; x.sum(1, keepdims=True) ; np.prod(x, 1) ; x.cumsum(1) ; np.add.reduce(x, axis=1)
np.sum(x, 1, np.complex128) ; x @ W ; np.matmul(x, V) ; np.dot(x, W) ; x.dot(V) ; np.vecdot(x, y)
np.einsum("ei,ei->e", x, y) ; np.cross(x[:, :3], y[:, 3:]) ; np.logaddexp(x, y) ; special.logit(x)
np.linalg.norm(x, 1, axis=1) ; np.linalg.norm(x.reshape(-1, 2, 3), inf, (1, 2))
""")

NUMPY_SCALED = _listed("""
np.mean(x, axis=1) ; x.mean(1) ; np.std(x, axis=1) ; x.std(axis=1) ; x.var(1) ; x.std(1, ddof=1)
np.var(x, 1, correction=1, keepdims=True) ; np.linalg.norm(x, axis=1)
""")
