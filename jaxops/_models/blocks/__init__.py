"""The kinds of layer. Each declares its tensors and its state, and adds to the residual stream."""

from jaxops._models.blocks.attention import Attention
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.mamba import Mamba
from jaxops._models.blocks.mlp import MLP, Experts
from jaxops._models.blocks.norm import RMSNorm
from jaxops._models.blocks.state import Places, Room, State, Tokens
