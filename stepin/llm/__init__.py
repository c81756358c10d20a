"""Language models behind any OpenAI-compatible endpoint, as reviewers, triggers and agents. Needs the `llm` extra."""

from stepin.llm.chat import ChatModel
from stepin.llm.player import play
from stepin.llm.reviewer import ModelReviewer
from stepin.llm.trigger import SemanticTrigger, validate_trigger

__all__ = ["ChatModel", "ModelReviewer", "SemanticTrigger", "play", "validate_trigger"]
