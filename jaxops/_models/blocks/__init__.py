"""The kinds of layer. Each declares its tensors and its state, and adds to the residual stream."""

from jaxops._models.blocks.attention import Attention
from jaxops._models.blocks.block import Block, Earlier, Stream
from jaxops._models.blocks.delta import DeltaNet
from jaxops._models.blocks.experts import ClampedExperts, Experts, ExpertsBesideMLP
from jaxops._models.blocks.layer_inputs import Gain, GatedInput, LayerInputs
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.mamba import Mamba
from jaxops._models.blocks.mlp import MLP
from jaxops._models.blocks.norm import NoNorm, RMSNorm
from jaxops._models.blocks.rope import Rope
from jaxops._models.blocks.routers import Router, SigmoidRouter
from jaxops._models.blocks.short_conv import ShortConv
from jaxops._models.blocks.state import Places, Room, Rows, State, Tokens
