"""What a model class of your own is built from."""

from models.base import LanguageModel
from models.cache import Cache
from models.config import ModelConfig
from models.layers.attention import attend, document_mask, token_positions
from models.layers.vocabulary import Head, TokenEmbedding

__all__ = [
    "Cache",
    "Head",
    "LanguageModel",
    "ModelConfig",
    "TokenEmbedding",
    "attend",
    "document_mask",
    "token_positions",
]
