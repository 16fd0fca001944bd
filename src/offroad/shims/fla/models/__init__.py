"""The cache of fla's models. The models themselves come with flash-linear-attention."""

__all__: list[str] = []
