"""Ordinary `nn.Module`s that map coordinates to values."""

from fasttucker.models.base import TensorModel
from fasttucker.models.costco import CoSTCo
from fasttucker.models.cp import CP
from fasttucker.models.kabin import KaBiN, NeuTucF
from fasttucker.models.ncf import NCF
from fasttucker.models.neumf import NeuMF
from fasttucker.models.tgl import TGL
from fasttucker.models.tucker import Tucker

__all__ = ["CP", "NCF", "TGL", "CoSTCo", "KaBiN", "NeuMF", "NeuTucF", "TensorModel", "Tucker"]
